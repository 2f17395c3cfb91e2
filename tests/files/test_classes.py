"""Which files are samples, and what their labels are."""

import io
import tarfile
import zipfile

import pytest

from partition import Files, FoldLoader, PreloadedDataset
from support.trees import tarred, unpacked, zipped


@pytest.fixture(params=["folder", "zip"])
def tree(request, tmp_path, write):
    def tree(*paths):
        files = {path: path.encode() for path in paths}
        if request.param == "zip":
            return write(zipped(files), "t.zip")
        return unpacked(tmp_path / "t", files)

    return tree


def labels(source, **options):
    files = Files(source, **options)
    return {row["path"]: (files.classes or [None])[row["label"]] for row in files}


def test_a_validation_folder_is_numbered_as_the_training_folder_was(tree):
    root = tree("train/ant/1.jpg", "train/cat/1.jpg", "train/dog/1.jpg", "val/dog/1.jpg")
    train = Files(root / "train")
    val = Files(root / "val", classes=train.classes)
    assert (val.classes, val[0]["label"]) == (["ant", "cat", "dog"], 2)
    assert [row["label"] for row in Files(root / "train", classes=("dog", "cat", "ant"))] == [
        2,
        1,
        0,
    ]
    with pytest.raises(ValueError, match="files in 'ant', 'cat', which classes= lacks"):
        Files(root / "train", classes=["dog"])
    with pytest.raises(ValueError, match="1 file in no class folder"):
        Files(root / "val/dog", classes=["ant", "cat"])


def test_the_folders_or_archives_of_a_list_may_be_the_classes(tree, write, tmp_path):
    root = tree("ant/1.jpg", "cat/1.jpg", "dog/1.jpg", "dog/2.jpg")
    with pytest.raises(ValueError, match="list of the class folders"):
        Files(root, classes=["dog", "cat"])
    for name in ("cat", "dog"):
        write(tarred({f"{name}.jpg": name.encode()}), f"s/{name}.tar")
    for source in ([root / "cat", root / "dog/*.jpg"], tmp_path / "s"):
        found = {(row["bytes"][:3], row["label"]) for row in Files(source, classes=["dog", "cat"])}
        assert found == {(b"dog", 0), (b"cat", 1)}


def test_what_systems_keep_for_themselves_shifts_no_label(tree):
    kept = "$RECYCLE.BIN/x", "@eaDir/x", "__pycache__/x.pyc", "cat/@eaDir/1.jpg/s.jpg", "cat/Icon\r"
    files = Files(tree("cat/1.jpg", "dog/1.jpg", "lost+found/x", "dog/Desktop.ini", *kept))
    assert [(row["path"], row["label"]) for row in files] == [("cat/1.jpg", 0), ("dog/1.jpg", 1)]


def test_notes_and_label_files_are_samples_only_where_the_others_are_no_pictures(tree):
    flat = "a/1.jpg", "a/metadata.csv", "b/1.csv", "b/labels.csv"
    root = tree(*flat, "c/x/1.jpg", "c/x/README.md", "c/run.sh", "d/x/1.py", "d/x/README.md")
    assert [len(Files(root / name)) for name in "abcd"] == [1, 2, 1, 2]
    assert len(Files(root / "a", classes=[None])) == 2


def test_folders_and_globs_that_overlap_are_refused(tree):
    root = tree("cat/1.jpg", "cat/2.png", "dog/1.jpg")
    for overlapping in (["*/*.jpg", "*/1.*"], ["", "cat"], ["", "cat/1.jpg"]):
        with pytest.raises(ValueError, match=r"1\.jpg' more than once"):
            Files([root / each for each in overlapping], classes=[])
    assert len(Files([root / "*/*.jpg", root / "*/*.png"])) == 3
    assert len(Files([root / "cat", root / "dog"])) == 3


@pytest.mark.parametrize("mark", [b"7z\xbc\xaf'\x1c", b"Rar!\x1a\x07\0"])
def test_an_archive_of_another_kind_is_not_one_sample(write, mark):
    with pytest.raises(ValueError, match="7z or RAR"):
        Files(write(mark, "data.bin"))


@pytest.mark.parametrize("classes", ["cat", {"cat"}, {"cat": 0}, 3, [0, 1], ["cat", "cat"]])
def test_classes_are_distinct_names_in_an_order(tmp_path, classes):
    with pytest.raises((TypeError, ValueError), match="classes= takes"):
        Files(unpacked(tmp_path, {"cat/1.jpg": b""}), classes=classes)


@pytest.mark.parametrize(
    "splits",
    [("train", "val"), ("seg_test", "seg_train"), ("annotations", "train2017", "val2017")],
)
def test_splits_are_not_taken_for_classes(tree, splits):
    root = tree(*(f"{split}/{kind}/1.jpg" for split in splits for kind in ("cat", "dog")))
    for options in ({}, {"classes": []}):
        with pytest.raises(ValueError, match=f"several splits.*{splits[-1]}"):
            Files(root, **options)
    assert set(labels(root, classes=splits).values()) == set(splits)
    assert Files([root / split for split in splits]).classes == ["cat", "dog"]


def test_splits_within_the_classes_are_not_merged(tree):
    root = tree(
        *(f"{kind}/{split}/1.off" for split in ("train", "test") for kind in ("bed", "cup"))
    )
    with pytest.raises(ValueError, match="several splits, such as 'test', 'train'"):
        Files(root)
    assert labels(root / "*/train") == {"bed/train/1.off": "bed", "cup/train/1.off": "cup"}
    assert len(Files([root / "*/train", root / "*/test"])) == 4
    assert len(Files(root, classes=["bed", "cup", None])) == 4


@pytest.mark.parametrize("folder", ["", "happy/"])
def test_splits_in_the_files_names_are_not_merged(tree, folder):
    root = tree(*(f"a/{folder}{split}_{n}.jpg" for split in ("train", "test") for n in range(3)))
    root /= "a"
    with pytest.raises(ValueError, match="several splits, such as 'test_0"):
        Files(root)
    assert len(Files(root / "**/train_*")) == 3
    assert len(Files(root, classes=["happy", None])) == 6


@pytest.mark.parametrize(
    "paths",
    [
        ("images/a.jpg", "labels/a.txt"),
        ("images/a.png", "masks/a.png"),
        ("annotations/all.json", "images/a.jpg"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"),
        ("photos/a.jpg", "trimaps/a.png"),
        ("boxes/a.xml", "photos/a.jpg"),
        ("txt/p1/a.txt", "wav48/p1/a.wav"),
    ],
)
def test_the_parts_of_a_sample_are_not_taken_for_classes(tree, paths):
    root, folders = tree(*paths), [path.partition("/")[0] for path in paths]
    with pytest.raises(ValueError, match=r"parts of the same samples.*classes=\["):
        Files(root)
    assert labels(root, classes=folders) == dict(zip(paths, folders, strict=True))
    assert labels(root, classes=[]) == dict.fromkeys(paths)


def test_masks_within_the_classes_are_not_samples_of_them(tree):
    root = tree(
        *(f"{kind}/{part}/1.png" for kind in ("ill", "well") for part in ("images", "masks"))
    )
    with pytest.raises(ValueError, match="'images', 'masks', which look like parts"):
        Files(root)
    assert labels(root / "*/images") == {"ill/images/1.png": "ill", "well/images/1.png": "well"}
    assert len(Files(root, classes=["ill", "well", None])) == 4


@pytest.mark.parametrize(
    "paths",
    [
        ("cat/1.jpg", "dog/1.jpg"),
        ("fake/1.png", "real/1.jpg"),
        ("mask/1.jpg", "no_mask/1.jpg"),
        ("with_mask/1.png", "without_mask/1.jpg"),
        ("fake_images/1.jpg", "real_images/1.jpg"),
        ("neg/1.txt", "pos/1.txt"),
        ("bus/bus_1.jpg", "train/train_1.jpg"),
        ("cat/train_1.jpg", "dog/train_2.jpg"),
    ],
)
def test_classes_may_number_their_files_alike(tree, paths):
    assert labels(tree(*paths)) == {path: path.partition("/")[0] for path in paths}


def test_the_shards_of_several_splits_are_one_source_only_in_a_list(write, tmp_path):
    shards = [write(tarred({f"{name}.jpg": b""}), f"s/{name}-0.tar") for name in ("train", "val")]
    with pytest.raises(ValueError, match=r"several splits.*val-0\.tar"):
        Files(tmp_path / "s")
    assert (len(Files(tmp_path / "s/train-*")), len(Files(shards))) == (1, 2)


@pytest.mark.parametrize(
    "classes",
    [
        ["bus", "train"],
        ["bullet_train", "freight_train", "truck"],
        ["invalid", "valid"],
        sorted(["test", "train", *(a + b for a in "abcde" for b in "abcde")]),
    ],
)
def test_a_class_may_be_named_like_a_split(tree, classes):
    root = tree(*(f"train/{name}/1.jpg" for name in classes))
    assert Files(root / "train").classes == classes


def test_a_folder_around_the_classes_is_not_taken_for_the_only_class(tmp_path):
    root = unpacked(tmp_path, dict.fromkeys(["pets/cat/1.jpg", "pets/dog/1.jpg"], b""))
    with pytest.raises(ValueError, match=r"would have the class 'pets'.*end the path in 'pets'"):
        Files(root)
    for classes, expected in [(["pets"], [0, 0]), (["dog", "cat"], [1, 0]), ([], [-1, -1])]:
        assert [row["label"] for row in Files(root, classes=classes)] == expected
    assert labels(root / "pets/cat") == {"1.jpg": None}


def test_what_describes_the_classes_is_no_sample(tree):
    others = "README.md", "README.txt", "LICENSE", "labels.csv", "download.sh", "pets.tar.gz"
    root = tree("cat/1.txt", "dog/1.txt", *others)
    assert labels(root) == {"cat/1.txt": "cat", "dog/1.txt": "dog"}
    every = Files(root, classes=["cat", "dog", None])
    assert sorted(row["label"] for row in every) == [-1] * len(others) + [0, 1]


def test_a_readme_hides_no_class_in_an_archive_and_is_no_sample_in_a_flat_folder(write, tmp_path):
    paths = "README.md", "pets/LICENSE", "pets/cat/1.jpg", "pets/dog/1.jpg"
    assert Files(write(zipped(dict.fromkeys(paths, b"")), "a.zip")).classes == ["cat", "dog"]
    root = unpacked(tmp_path / "t", dict.fromkeys(["1.md", "README.md"], b""))
    assert (labels(root), labels(root / "README.md")) == ({"1.md": None}, {"README.md": None})


@pytest.mark.parametrize(
    "strays", [["2.txt"], ["cover.png"], [f"{number}.npy" for number in range(20)]]
)
def test_a_file_in_no_class_that_may_be_a_sample_is_refused(tree, strays):
    root = tree("cat/1.txt", "dog/1.txt", *strays)
    with pytest.raises(ValueError, match=r"in no class folder.*'\*/\*'.*classes=\[\]"):
        Files(root)
    assert len(Files(root / "*/*")) == 2
    assert len(Files(root, classes=[])) == 2 + len(strays)


def test_a_shard_is_not_read_beside_its_compressed_copy(write, tmp_path):
    write(tarred({"x.jpg": b""}), "s/0.tar")
    write(tarred({"x.jpg": b""}, "gz"), "s/0.tar.gz")
    with pytest.raises(ValueError, match=r"both '0\.tar' and '0\.tar\.gz'"):
        Files(tmp_path / "s")
    assert len(Files(tmp_path / "s/*.tar")) == 1


def test_texts_beside_an_archive_are_not_taken_for_its_indexes(write, tmp_path):
    write(zipped({"x.txt": b""}), "t/old.zip")
    write("a", "t/a.txt")
    with pytest.raises(ValueError, match=r"beside the archives 'old\.zip'"):
        Files(tmp_path / "t")


def test_an_extension_matches_in_either_case_and_no_file_twice(tree):
    root = tree("cat/1.jpg", "cat/2.JPG", "dog/1.Jpg", "dog/2.png")
    assert list(labels(root / "*/*.jpg")) == ["cat/1.jpg", "cat/2.JPG", "dog/1.Jpg"]
    assert list(labels([root / "*/*.jpg", root / "*/*.JPG"])) == ["cat/1.jpg", "cat/2.JPG"]
    assert list(labels(root / "*/*.[j]pg")) == ["cat/1.jpg"]


def test_a_member_is_not_hidden_by_another_of_its_name(tmp_path):
    members = [("k.jpg", b"first"), ("k.cls", b"0"), ("./k.jpg", b"other")]
    with (
        tarfile.open(tmp_path / "a.tar", "w") as tar,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as z,
    ):
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
            z.writestr(name, data)
        # One file that was added twice is one member.
        z.writestr("./k.cls", b"0")
        link = tarfile.TarInfo("k.cls")
        link.type, link.linkname = tarfile.LNKTYPE, "k.cls"
        tar.addfile(link)
    for name in ("a.tar", "a.zip"):
        with pytest.raises(ValueError, match=rf"{name} holds 'k\.jpg' twice"):
            Files(tmp_path / name)
        assert [row["bytes"] for row in Files(tmp_path / name / "*.cls")] == [b"0"]
        assert [row["bytes"] for row in Files(tmp_path / name, keep_last=True)] == [b"0", b"other"]


def test_what_was_stored_under_other_classes_is_not_taken(tmp_path):
    root = unpacked(tmp_path / "t", dict.fromkeys(["cat/1.jpg", "dog/1.jpg"], b""))

    def loader(*classes):
        files = Files(root, classes=classes)
        return FoldLoader(PreloadedDataset(files, cache=tmp_path / "cache", shared=True))

    state = loader("cat", "dog").state_dict()
    assert loader("dog", "cat").dataset.array("label").tolist() == [1, 0]
    with pytest.raises(ValueError, match="state|data"):  # noqa: RUF043
        loader("dog", "cat").load_state_dict(state)
