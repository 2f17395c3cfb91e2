"""Files whose reading has changed since release f174433, and what that release stored of them.

With that release and tests/ on the path, `python old_defaults.py FOLDER` writes what is in
tests/tables/old_defaults.zip.
"""

import io
import json
import pickle
import sys
import tarfile
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from partition import Files, FoldLoader, PreloadedDataset, Table
from support.stored_files import as_stored

TEXT = {"dtype": {"v": str}}
# Each file, the keywords that restore its old reading, and others that give other rows or values.
CASES = {
    "blank.txt": ("a b\n\nc\nd\ne\n", {"skip_blank_lines": True}, {}),
    "hollow.csv": ("id,v\n1,2\n,\n3,4\n5,6\n", {"skip_blank_lines": True}, {}),
    "header.csv": (
        "apple,red\nlime,green\nplum,blue\nfig,brown\n",
        {"header": 0},
        {"header": None},
    ),
    "words.csv": ("text\napple\nhouse\nriver\n", {"header": 0}, {"header": None}),
    "marks.csv": ("a.jpg,1|2\nb.jpg,3|4\nc.jpg,5|6\n", {"sep": "|"}, {"sep": ",", "header": None}),
    "quotes.csv": ('id,v\n1,"a\n2,b\n3,c"\n4,d\n5,e\n6,f\n', {"quoting": 3}, {"quoting": 0}),
    "totals.csv": ("shop,v\na,1\nb,2\nc,4\nTotal,7\n", {"skipfooter": 0}, {"skipfooter": 1}),
    "word.csv": ("id,v\n1,5\n2,6\n3,?\n", TEXT, {"na_values": ["?"]}),
    "comma.csv": ('id,v\n1,5\n2,"1,234"\n3,7\n', {"thousands": ","}, {"decimal": ","}),
    "spaced.csv": ("id;v\n1;1 300,75\n2;2 000,5\n3;4 000,5\n", TEXT, {}),
    "long.csv": (f"id,v\n1,{2**53 + 1}\n2,5.0\n3,1\n", {"dtype": {"v": "float64"}}, TEXT),
    "boxes.txt": ("a.jpg 1,2,3,4,0\nb.jpg 5,6,7,8,1\nc.jpg 1,1,1,1,1\n", {"sep": ","}, {}),
    "russian.csv": (
        "text,v\nя иду,1\nя жду,2\nя сплю,3\n",
        {"encoding": "cp1252"},
        {"encoding": "cp1251"},
    ),
    "letter.csv": ("size,v\nи,1\nS,2\nM,3\n", {"encoding": "cp1252"}, {"encoding": "cp1251"}),
    "kinds.jsonl": ('{"v": 1}\n{"v": "1"}\n{"v": [1]}\n', TEXT, {}),
    "keys.json": (
        '{"a": {"x": 1}, "b": {"y": {"z": 2}}, "c": {"w": 1}}',
        {"orient": "index"},
        {"record_path": "b"},
    ),
    "text.h5": (None, {"dtype": {"v": bytes}}, {}),
    "shaped.arrow": (None, {"dtype": {"v": pa.large_list(pa.large_list(pa.int32()))}}, {}),
}

# Sources that are now refused without the keywords that restore their old reading.
REFUSED = {
    "twice.zip": (Table, {"keep_last": True}),
    "twice.tar": (Files, {"keep_last": True}),
    "parts.zip": (Files, {"classes": ["images", "labels"]}),
    "named.zip": (Files, {"classes": [None]}),
}


def write_archives(data):
    members = {
        "twice": [("a.csv", b"id,v\n1,2\n"), ("a.csv", b"id,v\n3,4\n5,6\n")],
        "parts": [("images/1.jpg", b"picture"), ("labels/1.txt", b"box")],
        "named": [("test_1.jpg", b"1"), ("train_1.jpg", b"2")],
    }
    for name, own in members.items():
        with zipfile.ZipFile(data / f"{name}.zip", "w") as archive:
            for member in own:
                archive.writestr(*member)
    with tarfile.open(data / "twice.tar", "w") as tar:
        for name, content in members["twice"]:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


def write_shaped(path, values, shape):
    """Write a column as Hugging Face's datasets write an `Array2D`."""
    notes = {
        "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
        "ARROW:extension:metadata": json.dumps([shape, "int32"]),
    }
    schema = pa.schema([pa.field("v", pa.list_(pa.list_(pa.int32())), metadata=notes)])
    with pa.ipc.new_stream(str(path), schema) as stream:
        stream.write_table(pa.table({"v": values}, schema))


def shown(table):
    return repr(table.take(range(len(table))).to_dict("list"))


def loader_of(table):
    return FoldLoader(PreloadedDataset(table), 1, shuffle=True, collate_fn=repr)


def write(folder):
    warnings.simplefilter("ignore")
    (data := folder / "data").mkdir()
    with h5py.File(data / "text.h5", "w") as file:
        file["v"] = np.array(["é".encode(), b"b", b"c"], h5py.string_dtype("utf-8", 4))
    write_shaped(data / "shaped.arrow", np.arange(12).reshape(3, 2, 2).tolist(), [2, 2])
    write_archives(data)
    stored = {}
    with as_stored(folder):
        for name, (text, _, _) in CASES.items():
            path = f"data/{name}"
            if text:
                Path(path).write_text(text, "cp1251")
            PreloadedDataset(path, cache=f"entries/{name}")
            unread = pickle.dumps(table := Table(path), 4)
            batches = iter(loader := loader_of(table))
            next(batches)
            stored[name] = {
                "state": loader.state_dict(),
                "rest": list(batches),
                "shown": shown(table),
                "pickles": [unread, pickle.dumps(table, 4)],
            }
        for name, (kind, _) in REFUSED.items():
            source = kind(f"data/{name}")
            rows = list(PreloadedDataset(source, cache=f"entries/{name}"))
            stored[name] = {"rows": sorted(map(repr, rows)), "pickle": pickle.dumps(source, 4)}
        Path("stored.pickle").write_bytes(pickle.dumps(stored, 4))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
