"""Loaders and samplers, as earlier releases pickled them."""

from __future__ import annotations

from typing import Any

from partition._legacy.stand_in import StandIn
from partition._serve.loader import FoldLoader
from partition._serve.sampler import FoldSampler

NAMES: dict[str, Any] = {
    "_loading.bookmark.Bookmark": StandIn,
    "_loading.dataset.Position": StandIn,
    "_loading.dataset.Batches": StandIn,
    "_loading.delivery.Delivery": StandIn,
    "_loading.delivery._Feed": StandIn,
    "_loading.delivery._Crossing": StandIn,
    "_loading.delivery._AsArray": StandIn,
    "_loading.loader.FoldLoader": FoldLoader,
    "_loading.loader.Progress": StandIn,
    "_loading.sampler.Visit": StandIn,
    "_loading.sampler.FoldSampler": FoldSampler,
    "_loading.sampler._Indices": StandIn,
}
