import collections
import copy
import datetime
import gc
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image
from torch.utils.data import DataLoader

from partition import PackedList
from support.data import assert_same, ragged, segments
from support.internals import without_memory_files
from support.workers import mapped_inodes

ITEMS = [
    *(None, True, 3, 2**70, -0.5, "", "é\ud800", b"\0", 1j, np.float16(2), np.datetime64("2024")),
    np.arange(6).reshape(2, 3).T,
    np.array(5),
    np.zeros((0, 3)),
    np.array(["text"]),
    torch.arange(4)[::2],
    torch.ones(2, dtype=torch.bfloat16),
    torch.tensor(1.5),
    (),
    {},
    [1, "a"],
    {"a": (1, {"b": None}), 2: b"x"},
    {(1, 2): 3},
    collections.OrderedDict(a=1),
    datetime.date(2024, 1, 2),
]


def test_an_item_comes_back_as_the_type_it_went_in():
    assert_same(list(PackedList(iter(ITEMS))), ITEMS)


leaves = st.one_of(
    st.none(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    npst.arrays(
        st.sampled_from(["u1", "f4", "?", ">i2"]), npst.array_shapes(min_dims=0, min_side=0)
    ),
)
samples = st.recursive(
    leaves,
    lambda inner: st.tuples(inner, inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@settings(max_examples=60)
@given(st.lists(samples, max_size=12))
def test_any_mixture_of_shapes_and_structures_round_trips(items):
    assert_same(list(PackedList(items)), items)


def test_structures_that_never_repeat_round_trip():
    items = [{f"word{n}": n} for n in range(600)]
    assert list(PackedList(items)) == items


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "P", "RGBA", "I;16", "F"])
def test_images_keep_their_pixels_and_palette(mode):
    image = Image.linear_gradient("L").resize((9, 5)).convert(mode)
    if mode == "P":
        image.putpalette(bytes(range(256)) * 3)
    (back,) = PackedList([image])
    assert (back.mode, back.size, back.tobytes()) == (mode, image.size, image.tobytes())
    assert back.getpalette() == image.getpalette()


def test_changing_an_item_never_changes_the_stored_one():
    buffer = np.zeros(3)

    def reused():
        for n in range(3):
            buffer[:] = n
            yield {"x": buffer, "t": torch.from_numpy(buffer)}

    packed = PackedList(reused())
    packed[1]["x"][:] = 9
    packed[1]["t"].add_(9)
    assert [(item["x"][0], item["t"][0]) for item in packed] == [(0, 0), (1, 1), (2, 2)]


def test_it_is_a_sequence():
    packed = PackedList("abcd")
    assert (packed[-1], packed[1:3], packed.index("c"), list(PackedList([]))) == (
        "d",
        ["b", "c"],
        2,
        [],
    )
    with pytest.raises(IndexError, match="Index 4 is out of range for 4"):
        packed[4]
    assert list(pickle.loads(pickle.dumps(packed))) == list(copy.deepcopy(packed)) == list("abcd")


def test_a_view_of_a_tensor_does_not_bring_its_storage():
    large = torch.zeros(1000, 1000)
    assert PackedList([large[0], [large[1]]]).nbytes < 10_000


def test_what_cannot_be_stored_is_named_and_its_memory_freed(linux):
    gc.collect()
    before = segments()
    with pytest.raises(TypeError, match="function cannot be stored"):
        PackedList([np.zeros(1 << 20), lambda: 0])
    assert segments() == before


@pytest.mark.parametrize("has_memfd", [True, False])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_map_the_same_file(linux, monkeypatch, method, has_memfd):
    if not has_memfd:
        without_memory_files(monkeypatch)
    packed = PackedList(map(ragged, range(50)))
    loader = DataLoader(
        packed,
        50,
        num_workers=1,
        collate_fn=mapped_inodes,
        multiprocessing_context=method,
        timeout=100,
    )
    ((batch, inodes),) = loader
    assert_same(batch, list(map(ragged, range(50))))
    segment = packed._store.segment
    assert segment.identity()[1] in inodes
    assert ("memfd" in os.readlink(f"/proc/self/fd/{segment.fileno()}")) == has_memfd


def test_a_python_built_without_memfd_create_still_keeps_samples_in_memory(linux, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda builds it
    descriptor = (packed := PackedList(map(ragged, range(50))))._store.segment.fileno()
    assert os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:")
    assert not os.get_inheritable(descriptor)
    assert_same(list(packed), list(map(ragged, range(50))))
