"""Finding and opening files: on this machine, behind a URL, and in archives."""

from partition._io.file import File, brief, compression_of
from partition._io.finding import Location, find, label_of, locations, verify_all
from partition._io.folders import Folder

__all__ = [
    "File",
    "Folder",
    "Location",
    "brief",
    "compression_of",
    "find",
    "label_of",
    "locations",
    "verify_all",
]
