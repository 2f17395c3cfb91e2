"""Padded batches equal those of NumPy and torch."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from partition import FoldLoader, PreloadedDataset
from support.data import assert_same


def test_what_cannot_be_padded_is_refused_with_a_fix_that_works():
    pairs = PreloadedDataset([({"ids": np.ones(n)}, n) for n in (1, 2)])
    with pytest.raises(RuntimeError, match=r"entry in pad=\{0: \{'ids': 0\}\}"):
        list(FoldLoader(pairs, 2, pad={"ids": 0}))
    assert next(iter(FoldLoader(pairs, 2, pad={0: {"ids": 0}})))[0]["ids"].shape == (2, 2)
    with pytest.raises(RuntimeError, match=r"shapes \(2, 2, 3\) and \(2, 2\).*in load="):
        list(FoldLoader(PreloadedDataset([np.ones((2, 2, 3)), np.ones((2, 2))]), 2, pad=0))


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", "c16"])
@pytest.mark.parametrize("pad", [0, 1])
@pytest.mark.parametrize(
    ("least", "most"),
    [
        ((1, 1, 3), (9, 9, 3)),
        ((3, 1, 1), (3, 9, 9)),
        ((0, 0), (3, 3)),
        ((1, 1, 1, 1), (2, 3, 4, 5)),
        ((1, 8000), (2, 8400)),
        ((8000,), (8400,)),
    ],
)
def test_arrays_of_unequal_sides_are_padded_as_by_numpy(dtype, pad, least, most):
    random = np.random.default_rng(0)
    shapes = random.integers(least, most, (30, len(most)), endpoint=True)
    samples = [random.integers(0, 100, shape).astype(dtype) for shape in shapes]
    batches = list(FoldLoader(PreloadedDataset(samples), 4, pad=pad))
    for first, batch in zip(range(0, 30, 4), batches, strict=True):
        part, sides = samples[first : first + 4], shapes[first : first + 4].max(axis=0)
        wide = [np.pad(a, [(0, n) for n in sides - a.shape], constant_values=pad) for a in part]
        assert_same(batch, default_collate(wide))
        assert batch.untyped_storage().nbytes() == batch.nbytes


@pytest.mark.parametrize("transform", [None, lambda sample: sample])
def test_padding_equals_pad_sequence(transform):
    lengths = np.random.default_rng(0).integers(0, 9, 50).tolist()
    samples = [
        {"ids": [n] * size, "mel": torch.full((size, 2), n / 2), "y": n}
        for n, size in enumerate(lengths)
    ]
    loader = FoldLoader(
        PreloadedDataset(samples, transform=transform), 7, pad={"ids": -100, "mel": 0.5}
    )
    for first, batch in zip(range(0, 50, 7), loader, strict=True):
        part = samples[first : first + 7]
        ids = pad_sequence([torch.tensor(s["ids"], dtype=torch.int64) for s in part], True, -100)
        mel = pad_sequence([s["mel"] for s in part], True, 0.5)
        assert_same(batch, {"ids": ids, "mel": mel, "y": torch.tensor([s["y"] for s in part])})
    images = PreloadedDataset(
        [np.ones((1, 2), np.uint8), np.ones((2, 1), np.uint8)], transform=transform
    )
    assert next(iter(FoldLoader(images, 2, pad=9))).tolist() == [[[1, 1], [9, 9]], [[1, 9], [1, 9]]]
    with pytest.raises(ValueError, match=r"uint8, which cannot be padded with -100"):
        list(FoldLoader(images, 2, pad=-100))
    with pytest.raises(ValueError, match=r"names the field 'idz'.*\['ids', 'mel', 'y'\]"):
        list(FoldLoader(PreloadedDataset(samples), 1, pad={"idz": 0}))
    with pytest.raises(RuntimeError, match=r"field 'mel'.*equal size.*its own entry in pad="):
        list(FoldLoader(PreloadedDataset(samples), 7, pad={"ids": 0}))
    for switch in (False, True):
        with pytest.raises(TypeError, match=f"would pad with {int(switch)}.*pad=0"):
            FoldLoader(images, 2, pad=switch)


@pytest.mark.parametrize("transform", [None, lambda sample: sample])
def test_padding_changes_no_value(transform):
    with pytest.raises(ValueError, match=f"holds {2**53 + 1}.*round"):
        list(FoldLoader(PreloadedDataset([[2**53 + 1], [0.5, 1.5]], transform=transform), 2, pad=0))
    halves = PreloadedDataset([np.ones(n, np.float16) for n in (1, 2)], transform=transform)
    with pytest.raises(ValueError, match="float16, which cannot be padded"):
        list(FoldLoader(halves, 2, pad=-1e9))
    assert next(iter(FoldLoader(halves, 2, pad=-np.inf)))[0].tolist() == [1, -np.inf]
    assert_same(
        PreloadedDataset([(np.arange(2, dtype=">i4"),)]).column(0), np.array([[0, 1]], np.int32)
    )
