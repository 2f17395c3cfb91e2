"""Which files of a folder or glob a Table reads."""

import gzip
import shutil
import uuid
import zipfile

import fsspec
import pandas as pd
import pytest

from partition import FoldLoader, PreloadedDataset, Table
from support.tables import content

CSV, RECORD = "a,b\n1,2\n", '{"a": 1}\n'
PARQUET = pd.DataFrame({"a": [1]}).to_parquet()

OTHER_SPLITS = [
    *("dev", "devel", "development", "devtest", "eval", "heldout", "minival", "PublicTest"),
    *("t10k", "testa", "testing", "testset", "unlabeled", "valid", "validate", "VAL"),
]


@pytest.fixture(params=["disk", "url"])
def folder(request, tmp_path):
    """Write files of one row each, and return their folder."""
    root = f"{tmp_path}/t" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/t"

    def folder(*names, text=None):
        for name in names:
            body = PARQUET if ".parquet" in name else text or (RECORD if ".json" in name else CSV)
            body = body if isinstance(body, bytes) else body.encode()
            with fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True, expand=False) as file:
                file.write(gzip.compress(body) if name.lower().endswith(".gz") else body)
        return root

    return folder


@pytest.mark.parametrize(
    ("data", "others"),
    [
        (
            ["train-00000-of-00002.parquet", "train-00001-of-00002.parquet"],
            ["README.md", "dataset_info.json", "anything.json", "about.txt", "_metadata", "x.jpg"],
        ),
        (
            ["0.jsonl", "1.jsonl"],
            ["metadata.json", "config.json", "LICENSE", "vocab.txt", ".b.json"],
        ),
        (["a.csv", "b.csv"], ["README.txt", "classes.txt", "a.xlsx", "b.csv.zip", "_tmp/c.csv"]),
        (["train/bus.csv", "train/train.csv"], ["_SUCCESS"]),
        (["latest.csv", "contest.csv", "value.csv", "device.csv", "blood_test.csv"], []),
        (["group=test/0.csv", "group=control/0.csv", "group=dev/0.csv"], []),
        (["vehicle=train/0.csv", "vehicle=bus/0.csv"], []),
        (["valid/0.csv", "invalid/0.csv"], []),
        (["en/train-00000-of-00001.csv", *(f"fr/train-0000{n}-of-00002.csv" for n in "12")], []),
        (["a.csv", "b.csv"], ["~$a.csv", "a.csv.part", "x.jpg.part", "@eaDir/a.csv"]),
        (["train.csv", "test.csv", *(f"{a}{b}.csv" for a in "abcde" for b in "abcde")], []),
        (["data/0.csv"], ["metadata/dataset.metadata.json", "snapshot/plot.png"]),
    ],
)
def test_an_ordinary_folder_needs_no_option(folder, data, others):
    assert len(Table(folder(*data, *others))) == len(data)


def test_data_that_is_named_like_a_note_is_read(folder):
    names = "success_cases.txt", "license_plates.txt", "citation_needed.txt", "readmes.txt"
    path = folder(*names, "README.txt", "LICENSE", "_SUCCESS", "notes.md", text="word\n")
    assert len(Table(path)) == len(Table(f"{path}/*.txt")) == 4


@pytest.mark.parametrize(
    ("data", "other", "text"),
    [
        ("a.jsonl", "b.json", None),
        ("a.csv", "b.txt", None),
        ("a.csv", "b.xlsx", None),
        ("a.csv", "_b.csv", None),
        ("a.csv", "b.csv.crdownload", None),
        ("a.csv", "readme.csv", None),
        ("a.parquet", "b.npz", None),
        ("a.txt", "success.txt", "word\n"),
        ("a.txt", "readme_texts.txt", "word\n"),
    ],
)
def test_a_file_that_may_hold_rows_is_not_left_out(folder, data, other, text):
    path = folder(data, other, "x.jpg", ".hidden.csv", text=text)
    with pytest.raises(ValueError, match=f"holds '{other}' beside '{data}'.*list of files"):
        Table(path)
    assert len(Table([f"{path}/{data}"])) == 1


def test_a_compressor_s_extension_chooses_no_format(folder):
    assert len(Table(folder("a.csv.gz", "b.csv.GZ", "metadata.json.gz") + "/*.gz")) == 2


def test_text_among_pictures_is_no_table(folder):
    path = folder("classes.txt", "cat/1.jpg", "dog/1.jpg", text="cat\ndog\n")
    with pytest.raises(ValueError, match=r"classes\.txt.*partition\.Files"):
        Table(path)
    assert len(Table(f"{path}/*.txt")) == 2


@pytest.mark.parametrize("names", [("a.csv", "a.csv.gz"), ("x/a.csv.gz", "x/a.csv.zst")])
def test_a_file_is_not_read_beside_its_compressed_copy(folder, names):
    path = folder(*names)
    with pytest.raises(ValueError, match=f"both '{names[0]}' and '{names[1]}'.*twice"):
        Table(path)
    assert len(Table(f"{path}/**/*.gz")) == 1


@pytest.mark.parametrize(
    "names",
    [
        ["train-0.csv", "test-0.csv"],
        ["train/a.csv", "val/a.csv"],
        ["en_dev.csv", "en_train2017.csv"],
        ["TrainSet.csv", "holdout.csv"],
        ["myTrainData.csv", "myTestData.csv"],
        ["data.csv", "test.csv"],
        ["data_batch_1.csv", "test_batch.csv"],
        ["news.csv", "news_test.csv"],
        *(["a/train.csv", f"a/{name}.csv"] for name in OTHER_SPLITS),
        ["test.csv", "trainval.csv"],
        ["xtest.csv", "xtrain.csv"],
        ["cv/a.csv", "tr/a.csv"],
        ["gallery.csv", "query.csv"],
        ["teste.csv", "treino.csv"],
        ["测试集.csv", "训练集.csv"],
        ["train_test_split/train.csv", "train_test_split/test.csv"],
        ["split=train/0.csv", "split=test/0.csv"],
        ["split=val/0.csv", "split=ood/0.csv"],
        ["year=1/set=train/0.csv", "year=1/set=eval/0.csv"],
        ["train-00000-of-00001.csv", "extra-00000-of-00001.csv"],
    ],
)
def test_splits_are_one_table_only_in_a_list(folder, names):
    path = folder(*names)
    for source in (path, f"{path}/**/*.csv"):
        with pytest.raises(ValueError, match=f"several splits.*{names[1]}.*list of files"):
            Table(source)
    assert len(Table([f"{path}/{name}" for name in names])) == 2


@pytest.mark.parametrize(
    "names", [["de.csv", "tr.csv"], ["blood_test.csv", "xray.csv"], ["contest.csv", "latest.csv"]]
)
def test_other_names_are_no_splits(folder, names):
    assert len(Table(folder(*names))) == 2


def test_one_split_is_chosen_by_a_glob_and_a_list_keeps_the_column(folder):
    path = folder("split=train/0.csv", "split=train/1.csv", "split=test/0.csv")
    assert len(Table(f"{path}/*=train/*")) == len(Table(f"{path}/split=train")) == 2
    both = [f"{path}/split={name}/0.csv" for name in ("train", "test")]
    assert content(both)["split"] == ["train", "test"]


def test_an_extension_matches_in_either_case_and_no_file_twice(folder):
    path = folder("a.csv", "b.CSV", "c.Csv")
    assert len(Table(path)) == len(Table(f"{path}/*.csv")) == len(Table(f"{path}/*.CSV")) == 3
    assert len(Table([f"{path}/*.csv", f"{path}/*.CSV"])) == 2
    assert len(Table(f"{path}/*.[c]sv")) == 1


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("snapshot/snapshot-1", "Paimon"),
    ],
)
def test_a_table_that_keeps_old_versions_is_refused(folder, mark, kind):
    path = folder(f"lake/{mark}", "lake/data/k=1/0.csv", "plain/data/k=1/0.csv")
    for part in ("", "lake", "lake/data", "lake/data/k=1/*.csv", "*/*/*/*.csv", "**/*.csv"):
        with pytest.raises(ValueError, match=f"{kind}.*current files"):
            Table(f"{path}/{part}")
    assert len(Table([f"{path}/lake/data/k=1/0.csv"])) == len(Table(f"{path}/p*/**/*.csv")) == 1


@pytest.mark.parametrize("other", ["train-00000-of-00001", "train-00000-of-00002-0123456789abcdef"])
def test_the_shards_of_two_saves_are_refused(folder, other):
    path = folder(
        "train-00000-of-00002.parquet", "train-00001-of-00002.parquet", f"{other}.parquet"
    )
    with pytest.raises(ValueError, match=f"two saves.*{other}"):
        Table(path)
    assert len(Table(f"{path}/*-of-00002.parquet")) == 2


def test_a_folder_that_lacks_shards_is_refused(folder):
    path = folder("data/train-00000-of-00003.parquet", "data/train-00002-of-00003.parquet")
    with pytest.raises(FileNotFoundError, match=r"2 of the 3 shards.*'\*\*/train-\*'"):
        Table(path)
    assert len(Table(f"{path}/**/train-*")) == 2


@pytest.mark.parametrize("copy", ["a (1).csv", "a - Copy.csv", "a copy 2.csv", "a 2.csv"])
def test_a_file_is_not_read_beside_its_copy(folder, copy):
    with pytest.raises(ValueError, match=r"both.*twice"):
        Table(folder("a.csv", copy))
    assert sorted(content(folder(copy, text="a,b\n3,4\n"))["a"]) == [1, 3]


@pytest.mark.parametrize(("link", "target"), [("latest", "v1"), ("latest.csv", "v1/a.csv")])
def test_a_link_does_not_double_a_file(write, tmp_path, linux, link, target):
    write(CSV, "t/v1/a.csv")
    for name in ("b.csv", "c.csv"):  # as in Hugging Face's cache
        (tmp_path / "t" / name).symlink_to(write(CSV, "blob"))
    assert len(Table(tmp_path / "t")) == 3
    (tmp_path / "t" / link).symlink_to(target)
    with pytest.raises(ValueError, match=r"both 'latest.*'v1/a\.csv'"):
        Table(tmp_path / "t")


def test_a_list_repeats_a_file_only_by_name(folder):
    path = folder("a.csv", "b.csv")
    for other in ("a.csv", "a*"):
        with pytest.raises(ValueError, match=r"a\.csv more than once"):
            Table([path, f"{path}/{other}"])
    assert len(Table([f"{path}/a.csv", f"{path}/a.csv", f"{path}/b*"])) == 3


def test_a_range_names_each_of_its_files(folder):
    path = folder("k=08/a.csv", "k=09/a.csv", "k=10/a.csv")
    assert content(path + "/k={09..10}/a.csv") == content(
        [f"{path}/k={k}/a.csv" for k in ("09", 10)]
    )
    with pytest.raises(FileNotFoundError, match="k=11"):
        Table(path + "/k={09..11}/a.csv")


@pytest.mark.parametrize("inside", ["t", "t/a.csv", "t/*.csv"])
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_path_into_an_archive_is_given_the_spelling_that_works(write, tmp_path, kind, inside):
    write(CSV, "in/t/a.csv")
    archive = shutil.make_archive(str(tmp_path / "a"), kind, tmp_path / "in", "t")
    with pytest.raises(FileNotFoundError, match="inside an archive") as caught:
        Table(f"{archive}/{inside}")
    assert len(Table(str(caught.value).split("'")[1])) == 1


def test_a_saved_hugging_face_dataset_has_the_rows_that_it_loads_with(tmp_path):
    pytest.importorskip("datasets.arrow_dataset")  # the repository has a folder of that name
    import datasets

    path = tmp_path / "saved"
    datasets.Dataset.from_dict({"v": list(range(6))}).save_to_disk(path, num_shards=3)
    datasets.Dataset.from_dict({"v": [100, 101]}).save_to_disk(path, num_shards=2)
    stock = datasets.load_from_disk(path)
    stock.map(lambda row: {"v": -row["v"]})
    assert content(path) == content(path / "*.arrow") == {"v": list(stock["v"])}
    assert content(path / "cache-*.arrow") == {"v": [-100, -101]}
    assert len(Table(path / "*-of-00003.arrow")) == 6
    (path / "data-00001-of-00002.arrow").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"lacks 'data-00001-of-00002\.arrow'"):
        Table(path)
    (tmp_path / "moved").rename(path / "data-00001-of-00002.arrow")
    datasets.DatasetDict(en=stock, fr=stock).save_to_disk(tmp_path / "dict")
    with pytest.raises(ValueError, match="several splits, such as 'en', 'fr'"):
        Table(tmp_path / "dict")


def test_a_zip_that_holds_its_table_twice_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("t.csv", CSV)
        with pytest.warns(UserWarning, match="Duplicate name"):
            archive.writestr("t.csv", "a,b\n3,4\n")
    for source in (path, f"zip://t.csv::{path}", f"zip://*.csv::{path}"):
        with pytest.raises(ValueError, match=r"holds 't\.csv' twice"):
            Table(source)


def test_what_was_stored_of_fewer_files_is_not_taken_for_more(write, tmp_path):
    write(CSV, "t/a.csv")
    write("a,b\n3,4\n", "t/b.CSV")

    def loader(glob):
        return FoldLoader(PreloadedDataset(tmp_path / "t" / glob, cache=tmp_path / "cache"))

    state = loader("*.[c]sv").state_dict()
    assert sorted(loader("*.csv").dataset.column("a")) == [1, 3]
    with pytest.raises(ValueError, match="state"):
        loader("*.csv").load_state_dict(state)
