"""A tree of files, as a folder and as archives, and the rows that it should give."""

import io
import tarfile
import zipfile

TREE = {
    f"{name}/{below}{n}.bin": f"{name} {below}{n} ".encode() * (n * 7)
    for name in ("dog", "cat", "cat-2", "Émeu")
    for below in ("", "old/")
    for n in (3, 10, 0, 2)
}
JUNK = dict.fromkeys(
    [".DS_Store", "__MACOSX/cat/._3.bin", "cat/._3.bin", ".git/x/y", "dog/Thumbs.db"], b"junk"
)


def rows_of(tree):
    classes = sorted({path.split("/")[0] for path in tree})
    return [
        {"path": path, "label": classes.index(path.split("/")[0]), "bytes": tree[path]}
        for path in sorted(tree, key=lambda path: path.split("/"))
    ]


def unpacked(root, tree):
    for path, data in tree.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return root


def zipped(tree, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for path, data in tree.items():
            archive.writestr(path, data)
    return buffer.getvalue()


def tarred(tree, compression=""):
    """A value is a file's bytes, or the type and target of a link."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for path, data in tree.items():
            info = tarfile.TarInfo(path)
            if isinstance(data, bytes):
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
            else:
                info.type, info.linkname = data
                archive.addfile(info)
    return buffer.getvalue()
