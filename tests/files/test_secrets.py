"""No pickle, checkpoint or YAML dump holds a credential, and workers still get them."""

import base64
import copy
import multiprocessing
import pickle
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from partition import Files, FoldLoader, FoldSampler, PreloadedDataset, Table
from support.servers import serving
from support.tables import content
from support.trees import zipped

pytest.importorskip("aiohttp")
yaml = pytest.importorskip("yaml")

CSV, COLUMNS = "a,b\n1,2\n", {"a": [1], "b": [2]}
SECRET = "s3cr3t"
HEADERS = {"headers": {"X-Key": SECRET}}


@pytest.fixture
def web():
    with serving() as server:
        server.url = server.put("a.zip", zipped({"a.csv": CSV}))
        yield server


def holders(url, options):
    """Return every public object that may hold a source, used and unused."""
    found = [Table(url, storage_options=options)]
    for source in (Table(url, storage_options=options), Files(url, storage_options=options)):
        dataset = PreloadedDataset(source)
        loader = FoldLoader(dataset)
        assert len(list(loader)) == 1
        found += [source, dataset, loader, loader.state_dict(), FoldSampler(dataset), dataset.fold]
    return [*found, PreloadedDataset(url), PreloadedDataset(Subset(source, [0]))]


def shows_secret(dump):
    """YAML writes bytes in base64, in which a text has three spellings."""
    spellings = [base64.b64encode(b"x" * n + SECRET.encode())[4:8] for n in range(3)]
    return SECRET.encode() in dump or any(b"!!binary" in dump and s in dump for s in spellings)


@pytest.mark.parametrize("chain", ["", "zip://*.csv::"])
def test_no_stored_form_of_any_object_holds_a_secret(web, chain):
    url = chain + web.url.replace("//", f"//me:{SECRET}@") + f"?sig={SECRET}"
    for value in holders(url, {"http": HEADERS} if chain else HEADERS):
        assert not shows_secret(pickle.dumps(value)), value
        assert not shows_secret(yaml.dump(value).encode()), value


@pytest.mark.parametrize(
    "options",
    [
        {"key": SECRET, "secret": SECRET, "endpoint_url": f"https://me:{SECRET}@host"},
        {"client_kwargs": {"aws_session_token": SECRET}, "token": {"type": SECRET}},
        {"jwt": SECRET, "pkey": SECRET.encode(), "proxy": f"http://me:{SECRET}@host"},
        {"anything": [SECRET], "session": ValueError(SECRET), "fo": f"https://host/a?{SECRET}"},
    ],
)
def test_a_secret_under_any_name_is_left_out(options):
    pytest.importorskip("fsspec").filesystem("memory").pipe("/secrets/a.csv", CSV.encode())
    for taker in (Table, Files):
        assert not shows_secret(pickle.dumps(taker("memory://secrets", storage_options=options)))


def test_lightning_writes_no_secret(web, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, table, files, dataset):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    url = f"{web.url}?sig={SECRET}"
    table, files = Table(url, storage_options=HEADERS), Files(url, storage_options=HEADERS)
    dataset = PreloadedDataset(table)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=tmp_path,
        logger=lightning.pytorch.loggers.CSVLogger(tmp_path),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Lightning's advice
        trainer.fit(Model(table, files, dataset), FoldLoader(dataset))
    [hparams], [checkpoint] = tmp_path.rglob("hparams.yaml"), tmp_path.rglob("*.ckpt")
    for path in (hparams, checkpoint):
        assert b"a.zip" in path.read_bytes()
        assert not shows_secret(path.read_bytes())
    assert content(table) == COLUMNS


def test_copies_and_workers_keep_the_credentials(web):
    web.key = SECRET
    url = f"{web.url}?sig={SECRET}"
    table, files = Table(url, storage_options=HEADERS), Files(url, storage_options=HEADERS)
    assert content(copy.deepcopy(table)) == content(copy.copy(table)) == COLUMNS
    receiver, sender = multiprocessing.Pipe()
    sender.send(table)
    assert content(receiver.recv()) == COLUMNS
    [row] = DataLoader(files, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert row == copy.deepcopy(files)[0] == {"path": "a.csv", "label": -1, "bytes": CSV.encode()}


def restored(source):
    return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(source))))


def test_a_restored_source_reads_without_them_or_says_what_it_lacks(web):
    url = web.url.replace("//", f"//me:{SECRET}@")
    table, files = Table(url, storage_options=HEADERS), Files(url, storage_options=HEADERS)
    assert (content(restored(table)), list(restored(files))) == (COLUMNS, list(files))
    web.key = SECRET
    for read, source in ((content, table), (list, files)):
        with pytest.raises(PermissionError, match=r"pickle.*headers.*password.*environment"):
            read(restored(source))


@pytest.mark.parametrize("how", ["?sheet=2", {"params": {"sheet": 2}}])
def test_a_restored_url_is_not_read_without_its_query(web, how):
    url, options = (web.url + how, {}) if isinstance(how, str) else (web.url, how)
    sources = [taker(url, storage_options=options) for taker in (Table, Files)]
    web.requests.clear()
    for read, source in zip((content, list), map(restored, sources), strict=True):
        with pytest.raises(PermissionError, match=r"had a query.*other data"):
            read(source)
    assert not web.requests


def test_a_token_in_a_fragment_is_left_out(web):
    table = Table(f"{web.url}#access_token={SECRET}")
    assert content(table) == COLUMNS
    assert not shows_secret(repr(table).encode() + pickle.dumps(table))
