"""Files beside torchvision's ImageFolder."""

import io
from pathlib import Path

import pytest
from PIL import Image

from partition import Files

ImageFolder = pytest.importorskip("torchvision.datasets").ImageFolder


def pictures(root, *paths):
    for shade, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (shade, 0, 0)).save(root / path, "PNG")
    return root


def ours(files):
    return [(row["path"], row["label"]) for row in files]


def theirs(stock):
    return [(Path(path).relative_to(stock.root).as_posix(), label) for path, label in stock.samples]


def test_classes_labels_and_rows_are_the_same(tmp_path):
    classes = "dog", "Dog", "cat", "cat-2", "cat 3", "train", "10", "9", "Émeu", "_other"
    names = "1.png", "10.png", "2.PNG", "a.jpeg", "B.png"
    root = pictures(tmp_path, *(f"{kind}/{name}" for kind in classes for name in names))
    for name in ("README.md", "labels.csv"):
        (root / name).write_text("about")
    files, stock = Files(root), ImageFolder(root)
    assert (files.classes, ours(files)) == (stock.classes, theirs(stock))
    for row, (image, _) in zip(files, stock, strict=True):
        assert Image.open(io.BytesIO(row["bytes"])).tobytes() == image.tobytes()


def test_given_classes_number_a_folder_as_a_subclass_would(tmp_path):
    pictures(tmp_path, "train/ant/1.png", "train/cat/1.png", "train/dog/1.png", "val/dog/1.png")
    train = ImageFolder(tmp_path / "train")

    class Validation(ImageFolder):
        def find_classes(self, directory):
            return train.classes, train.class_to_idx

    files = Files(tmp_path / "val", classes=train.classes)
    assert ours(files) == theirs(Validation(tmp_path / "val", allow_empty=True))


def test_an_empty_class_keeps_its_number_as_with_allow_empty(tmp_path):
    (pictures(tmp_path, "a/1.png", "c/1.png") / "b").mkdir()
    assert ours(Files(tmp_path)) == theirs(ImageFolder(tmp_path, allow_empty=True))


def test_subfolders_give_the_same_labels_in_another_order(tmp_path):
    root = pictures(tmp_path, "cat/a.png", "cat/old/1.png", "cat/z.png", "dog/1.png")
    assert ours(Files(root)) == sorted(theirs(ImageFolder(root))) != theirs(ImageFolder(root))


def test_hidden_pictures_and_files_of_other_kinds_are_where_they_differ(tmp_path):
    root = pictures(tmp_path, "cat/1.png", "cat/.2.png", "dog/1.png")
    (root / "dog/1.txt").write_text("a dog")
    assert set(ours(Files(root))) ^ set(theirs(ImageFolder(root))) == {
        ("cat/.2.png", 0),
        ("dog/1.txt", 1),
    }
    pictures(root, ".ipynb_checkpoints/1.png")
    assert ImageFolder(root).classes == [".ipynb_checkpoints", *Files(root).classes]
