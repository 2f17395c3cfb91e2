"""Files and their locations, as earlier releases pickled them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from partition._io import File
from partition._io.containers import Container
from partition._io.file import DiskFile
from partition._io.finding import remote_root
from partition._io.folders import DiskFolder
from partition._io.patterns import steps_of
from partition._io.remote_files import NamedUrl, RemoteFile, RemoteFolder
from partition._io.spool import Spool
from partition._io.tars import Tar
from partition._io.zips import Zip
from partition._legacy.stand_in import StandIn
from partition._sources.files.catalog import decoded


class _Upgrade:
    """Turns one source's objects into today's, with no look at a disk or a server."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._folders: dict[int, RemoteFolder] = {}

    def folder(self, remote: StandIn) -> RemoteFolder:
        if id(remote) not in self._folders:
            old = vars(remote)
            folder = remote_root(old["url"], old["_storage"], self._spool)
            glob = folder.typed
            if old["kind"] != "pattern":
                folder = replace(folder, root=glob and glob.rstrip("/") + "/")
            else:
                is_literal = old["_pattern"] != old["path"]
                glob = glob.replace("[", "[[]") if is_literal else glob
                folder = replace(folder, glob=steps_of(glob))
            self._folders[id(remote)] = folder
        return self._folders[id(remote)]

    def _name(self, remote: StandIn, path: str) -> str:
        """Return a file system's path from the part of the URL before any wildcard on."""
        fixed = len(steps_of(vars(remote)["path"])) - len(steps_of(self.folder(remote).typed))
        return "/".join(steps_of(path)[fixed:])

    def file(self, file: StandIn) -> File:
        old = vars(file)
        facts = {name: old[name] for name in ("label", "size", "marks", "hive")}
        if old["blob"] is None:
            return DiskFile(absolute=old["path"], **facts)
        blob = vars(old["blob"])
        folder = self.folder(blob["remote"])
        return RemoteFile(
            remote=folder.remote,
            name=self._name(blob["remote"], blob["path"]),
            folder=None if vars(blob["remote"])["kind"] == "file" else folder,
            **facts,
        )

    def container(self, part: StandIn) -> Container:
        old = vars(part)
        if "file" in old:
            archive = self.file(old["file"]), old["_root"].split("/")[:-1], old["_obstacles"]
            if "_compression" not in old:
                return Zip(*archive)
            compression = old["_compression"]
            return Tar(*archive, compression, old["inflated_size"] if compression else 0)
        if "_remote" not in old:
            return DiskFolder(label=old["label"], root=old["_root"], glob=[])
        folder = self.folder(old["_remote"])
        root = self._name(old["_remote"], old["_root"])
        glob = folder.glob[len(steps_of(root)) :]
        return replace(folder, label=old["label"], root=root and root + "/", glob=glob)


def released_files(files: Iterable[StandIn]) -> list[File]:
    """Return the files that a Table of release f174433 had found."""
    return list(map(_Upgrade().file, files))


def catalog_fields(old: dict[str, Any]) -> dict[str, object]:
    upgrade = _Upgrade()
    containers: list[Container] = []
    parts: list[int] = []  # the old part of each
    urls: dict[str, int] = {}
    for number, part in enumerate(old["parts"]):
        if "_files" in vars(part):  # one part then, and one container each now
            for path, file in vars(part)["_files"].items():
                urls[path] = len(containers)
                containers.append(NamedUrl(cast(RemoteFile, upgrade.file(file))))
        else:
            containers.append(upgrade.container(part))
        parts += [number] * (len(containers) - len(parts))
    owners = old["owners"]
    if urls:  # which were the last part
        owners = owners.astype("u4")
        for row in (owners == parts[-1]).nonzero()[0].tolist():
            owners[row] = urls[decoded(old["_text"][old["_ends"][row] : old["_ends"][row + 1]])]
    return {
        "label": old["label"],
        "classes": old["classes"],
        "containers": containers,
        "bases": [vars(old["parts"][number]).get("base", "") for number in parts],
        "prefixes": [old["_prefixes"][number] for number in parts if old["_prefixes"]],
        "text": old["_text"],
        "ends": old["_ends"],
        "owners": owners,
        "labels": old["labels"],
        "addresses": old["_entries"],
    }
