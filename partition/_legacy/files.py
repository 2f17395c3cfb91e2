"""Files and their locations, as earlier releases pickled them."""

from __future__ import annotations

from typing import Any

from partition._legacy.stand_in import StandIn

NAMES: dict[str, Any] = {
    "_tables.files.File": StandIn,
    "_tables.listing.Entry": StandIn,
    "_tables.listing._Disk": StandIn,
    "_tables.listing._Remote": StandIn,
}
