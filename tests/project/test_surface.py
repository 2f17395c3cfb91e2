import importlib
import inspect

import pytest

import partition
from support.programs import ROOT

SIGNATURES = {
    "partition": "(data, *, rank=None, world_size=None, process_group=None, shuffle=True, seed=0, "
    "epoch=0, drop_last=False, pad=True, rows=None, stratify=None)",
    "Table": "(path, *, columns=None, dtype=None, format=None, sep=None, header='infer', "
    "names=None, skiprows=None, skipfooter=None, skip_blank_lines=None, skipinitialspace=None, "
    "quoting=None, quotechar=None, escapechar=None, decimal=None, thousands=None, na_values=None, "
    "encoding=None, orient=None, record_path=None, storage_options=None, raw=False, "
    "keep_last=False)",
    "Table.take": "(self, rows)",
    "Files": "(path, *, classes=None, keep_last=False, storage_options=None)",
    "PackedList": "(items)",
    "PreloadedDataset": "(source, load=None, *, fold=None, columns=None, transform=None, "
    "threads=None, progress=None, cooperative=False, shared=False, cache=None, cache_key=None, "
    "max_memory=None, num_workers=0, batched=False, flatten=False, max_errors=0, freeze=False)",
    "PreloadedDataset.build_once": "(make, **options)",
    "PreloadedDataset.array": "(self, name)",
    "PreloadedDataset.with_transform": "(self, function)",
    "PreloadedDataset.column": "(self, name)",
    "PreloadedDataset.exchange": "(self, epoch, fraction=1.0)",
    "FoldSampler": "(dataset, *, shuffle=True)",
    "FoldSampler.set_epoch": "(self, epoch)",
    "FoldLoader": "(dataset, batch_size=1, shuffle=False, *, exchange=0.0, seed=None, "
    "weights=None, max_tokens=None, pad=None, batch_transform=None, **dataloader_options)",
    "FoldLoader.set_epoch": "(self, epoch)",
    "FoldLoader.state_dict": "(self)",
    "FoldLoader.load_state_dict": "(self, state)",
    "CachedDataset": "(dataset, *, max_memory=None, directory=None)",
    "CachedDataset.stats": "(self)",
    "cached": "(function)",
    **dict.fromkeys(["gather", "describe", "value_counts"], "(values, fold, *, by_position=False)"),
}
PROPERTIES = {
    "Fold": {"indices", "is_padding", "total", "rank", "world_size", "seed", "epoch"},
    "Table": {"columns"},
    "FoldSampler": {"epoch", "seed", "shuffle"},
    "Files": {"classes"},
    "PackedList": {"nbytes"},
    "PreloadedDataset": {"fold", "nbytes", "errors"},
}


def signature(function):
    if inspect.isclass(function):
        return signature(function.__init__).replace("self, ", "", 1)
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_public_names_and_signatures_are_as_promised():
    calls, properties = {}, {}
    for name in partition.__all__:
        public = getattr(partition, name)
        calls[name] = signature(public)
        for member, value in vars(public).items():
            if isinstance(value, property) and not member.startswith("_"):
                properties.setdefault(name, set()).add(member)
            elif not member.startswith("_"):
                calls[f"{name}.{member}"] = signature(getattr(public, member))
    del calls["Fold"]  # only partition() makes one
    assert (calls, properties) == (SIGNATURES, PROPERTIES)


@pytest.mark.parametrize(
    ("framework", "name", "expected"),
    [
        ("accelerate", "prepare_loader", "(loader, accelerator)"),
        ("transformers", "FoldTrainer", "(*args, exchange=0.0, **options)"),
    ],
)
def test_the_integrations_are_as_promised(framework, name, expected):
    pytest.importorskip(framework)
    module = importlib.import_module(f"partition.integrations.{framework}")
    assert (module.__all__, signature(getattr(module, name))) == ([name], expected)


def test_the_reference_shows_the_real_signatures():
    page = (ROOT / "docs/api.md").read_text()
    for name in SIGNATURES.keys() - {"Table"}:
        assert (
            name.split(".")[-1] + SIGNATURES[name].replace("self, ", "").replace("self", "") in page
        )
