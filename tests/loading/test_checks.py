"""A sample must depend on its row alone. What does not is refused, and all else passes."""

import collections
import dataclasses
import functools
import io
import itertools
import os
import random
import re
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

from partition import PreloadedDataset, partition
from support.data import assert_same
from support.ranks import on_ranks

ADVICE = r".*transform=.*CachedDataset.*freeze=True"
NAMES = ["cat", "dog", "eel", "fox", "gnu"] * 20


class Flip:
    """Has a generator of its own, as the transforms of MONAI and albumentations do."""

    def __init__(self, draw, p):
        self.draw, self.p = draw, p

    def __call__(self, row):
        return {"id": row, "x": -1 if self.draw() < self.p else 1}


class Augmenting(Dataset):
    def __init__(self, *steps):
        self.steps = list(steps)

    def __len__(self):
        return 50

    def __getitem__(self, row):
        return self.steps[0](row)


def drawing_by(generator):
    return lambda: torch.rand(1, generator=generator).item()


def lazily(make):
    made = []

    def draw():
        made[:] = made or [make(0)]
        return made[0].random()

    return draw


def by_new_torch_generator():
    generator = torch.Generator()
    generator.seed()
    return torch.rand((), generator=generator)


def spawning(seeds):
    return lambda: np.random.default_rng(seeds.spawn(1)[0]).random()


def running_maximum():
    most = [1]

    def load(row):
        most[0] = max(most[0], row)
        return {"x": (row + 1) / most[0]}

    return load


def drifting():
    calls = itertools.count()
    return lambda row: {"x": np.float32([row + 1.5, 2]) * (1 + 1e-4 * (next(calls) > 20))}


def counting():
    numbers = itertools.count()
    return lambda row: {"x": next(numbers)}


REFUSED = {
    "random": lambda: Flip(random.random, 0.5),
    "rarely": lambda: Flip(random.random, 0.03),
    "numpy": lambda: Flip(np.random.rand, 0.1),
    "torch": lambda: Flip(drawing_by(None), 0.1),
    "own Random": lambda: Flip(random.Random(0).random, 0.03),
    "own RandomState": lambda: Flip(np.random.RandomState(0).rand, 0.03),
    "own Generator": lambda: Flip(np.random.default_rng(0).random, 0.03),
    "own torch.Generator": lambda: Flip(drawing_by(torch.Generator()), 0.03),
    "a new generator": lambda: lambda row: {"x": np.random.default_rng().normal(size=3)},
    "faint noise": lambda: lambda row: {"x": 1 + 1e-7 * np.random.rand(3)},
    "one class only": lambda: lambda row: {"x": random.random() if 20 <= row < 25 else 0.0},
    "a running maximum": running_maximum,
    "a counter": counting,
    "a slight drift": drifting,
    "very rarely": lambda: Flip(random.random, 1e-4),
    "very rarely, numpy": lambda: Flip(np.random.rand, 1e-4),
    "very rarely, its own": lambda: Flip(random.Random(0).random, 1e-4),
    "very rarely, its own of numpy": lambda: Flip(np.random.default_rng(0).random, 1e-4),
    "very rarely, its own RandomState": lambda: Flip(np.random.RandomState(0).rand, 1e-4),
    "very rarely, its own of torch": lambda: Flip(drawing_by(torch.Generator()), 1e-4),
    "very rarely, a new one": lambda: Flip(lambda: random.Random().random(), 1e-4),
    "very rarely, a new one's third": lambda: Flip(
        lambda: 1 - np.random.default_rng().random(3)[2], 1e-4
    ),
    "very rarely, one that it makes and keeps": lambda: Flip(lazily(np.random.default_rng), 1e-4),
    "rarely, spawned": lambda: Flip(spawning(np.random.SeedSequence(0)), 0.03),
    "rarely, a new one of torch": lambda: Flip(by_new_torch_generator, 0.1),
    "very rarely, torch": lambda: Flip(drawing_by(None), 1e-4),
    "nearly always": lambda: Flip(random.random, 1 - 1e-4),
    "nearly always, torch": lambda: Flip(drawing_by(None), 1 - 1e-4),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_random_or_stateful_load_is_refused_unless_it_is_frozen(case):
    for build in (
        functools.partial(PreloadedDataset, range(50), REFUSED[case]()),
        functools.partial(PreloadedDataset, Augmenting(REFUSED[case]())),
        functools.partial(PreloadedDataset.build_once, lambda: Augmenting(REFUSED[case]())),
    ):
        with pytest.raises(ValueError, match=rf"row \d+.*sample\['x'\] differs{ADVICE}"):
            build()
        assert len(build(freeze=True)) == 50


MODES = [{"threads": 3}, {"num_workers": 2}, {"shared": True}, {"max_errors": 50}]


@pytest.mark.parametrize("options", MODES, ids=str)
def test_the_refusal_comes_before_a_long_load(options):
    def load(row):
        assert row < 10 or os._exit(1)
        return random.random()

    with pytest.raises(ValueError, match="row 0"):
        PreloadedDataset(range(10**6), load, **options)


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_draw_is_found_whatever_the_users_seed(seed):
    random.seed(seed)
    with pytest.raises(ValueError, match=ADVICE):
        PreloadedDataset(range(1), Flip(random.random, 1e-4))


def test_one_random_row_among_many_is_found():
    with pytest.raises(ValueError, match=f"row 7777 {ADVICE}"):
        PreloadedDataset(range(20_000), lambda row: np.full(4096, row == 7777 and random.random()))


def test_a_shard_is_checked_by_its_first_samples():
    def endless(row):
        while True:
            yield random.random()

    with pytest.raises(ValueError, match=f"row 0{ADVICE}"):
        PreloadedDataset(range(3), endless, flatten=True)


def test_a_load_that_uses_up_what_it_reads_is_told_so():
    waiting = dict(enumerate("abc"))
    with pytest.raises(ValueError, match=r"row 0 once, and then raised KeyError.*freeze=True"):
        PreloadedDataset(range(3), waiting.pop, max_errors=3)


class Plain:
    def __init__(self, row):
        self.values, self.itself = np.arange(row), self


@dataclasses.dataclass
class Timed:
    row: int
    seconds: float = dataclasses.field(default_factory=time.perf_counter_ns, compare=False)


def seeded(row):
    random.seed(row), np.random.seed(row), torch.manual_seed(row)
    return random.random(), np.random.rand(), torch.rand(2)


def refilling(row, buffer=np.zeros(3)):  # noqa: B008
    buffer[:] = row
    return buffer


def odd_values(row):
    return {
        "nan": [float("nan"), np.full(2, np.nan), torch.tensor(np.nan).bfloat16(), pd.NaT, pd.NA],
        "sets": [{f"{row}{n}" for n in range(9)}, frozenset({Plain(1), Plain(2)}), {float("nan")}],
        "objects": [Plain(row), Timed(row), {Plain(0): 1}, collections.deque([row]), len, int],
        "image": Image.new("P", (3, 2), row),
        "frame": pd.DataFrame({"a": [row, None], "b": ["x", None]}),
        "arrays": [np.ma.array([1, 2], mask=[0, 1]), np.zeros(1, "i4,f4"), np.array([None, 2**70])],
        "sparse": torch.eye(2).to_sparse(),
    }


def summed_in_any_order(row):
    values = np.linspace(0.1, 9, 999, dtype=np.float32) * row
    schedule = np.random.default_rng(list(os.urandom(8)))  # as unseen as that of threads
    return schedule.permutation(values).cumsum()[-1]


PURE = {
    "seeded by its row": seeded,
    "a generator seeded by its row": lambda row: np.random.default_rng(row).random(),
    "a memo": functools.lru_cache(maxsize=None)(lambda row: [row]),
    "labels numbered in one process": lambda row, seen={}: seen.setdefault(-row % 7, len(seen)),
    "one buffer": refilling,
    "odd values": odd_values,
    "rounding": summed_in_any_order,
}


@pytest.mark.parametrize("case", PURE)
def test_a_pure_load_passes_after_at_most_16_more_calls(case):
    calls = []
    data = PreloadedDataset(range(200), lambda row: (calls.append(row), PURE[case](row))[1])
    assert len(data) == 200
    assert 200 < len(calls) <= 216


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_load_that_draws_for_nothing_passes_and_leaves_its_generator_random(make):
    held = make(0)

    def load(row):
        return row * (held.random() < 1) * (make().random() < 1)

    assert list(PreloadedDataset(range(50), load)) == list(range(50))
    assert len({round(each.random(), 4) for each in [held] * 9}) > 5
    assert len({make().random() for _ in range(9)}) == 9


def projecting():
    projection = functools.cache(lambda: np.random.rand())
    return lambda row: row * projection()


def test_what_the_first_call_draws_for_good_follows_the_users_seed(tmp_path):
    for seed, entries in (3, 1), (4, 2), (3, 2):
        np.random.seed(seed)
        data = PreloadedDataset(range(9), projecting(), cache=tmp_path)
        assert data[1] == np.random.RandomState(seed).rand()
        assert len(list(tmp_path.iterdir())) == entries


def test_workers_that_would_each_draw_their_own_for_good_are_refused():
    with pytest.raises(ValueError, match=ADVICE):
        PreloadedDataset(range(99), projecting(), num_workers=2)


def by_dict(name, numbers):
    return numbers.setdefault(name, len(numbers))


def by_list(name, names):
    names += [name] * (name not in names)
    return names.index(name)


@pytest.mark.parametrize(("number", "kind"), [(by_dict, dict), (by_list, list)])
@pytest.mark.parametrize("names", [NAMES, ["cat"] * 30 + ["dog"] + ["cat"] * 69])
def test_numbering_is_refused_over_a_fold_or_a_cache_with_no_other_rank_to_ask(
    number, kind, names, tmp_path
):
    fold = partition(names, rank=0, world_size=2, shuffle=False)
    for options in ({"fold": fold}, {"cache": tmp_path}):
        table = kind()
        with pytest.raises(ValueError, match=f"numbered as they are met{ADVICE}"):
            PreloadedDataset(names, lambda name, table=table: number(name, table), **options)
        assert sorted(table) == sorted(set(names))


def test_memos_that_look_like_a_numbering_pass_and_are_left_whole(tmp_path):
    codes, met, shouted = {}, [], []

    def load(name):
        if name not in met:
            met.append(name)
            shouted.append(name.upper())
        return codes.setdefault(name, ord(name[0])), shouted[met.index(name)]

    data = PreloadedDataset(NAMES, load, cache=tmp_path)
    assert list(data) == [(ord(name[0]), name.upper()) for name in NAMES]
    assert list(codes) == met == [name.lower() for name in shouted] == NAMES[:5]


def test_a_vocabulary_that_is_read_at_the_first_call_passes(tmp_path):
    vocabulary = {}

    def load(name):
        if not vocabulary:
            vocabulary.update(zip(NAMES, range(4), strict=False))
        return vocabulary.get(name, -1)

    assert list(PreloadedDataset(NAMES, load, cache=tmp_path)) == [0, 1, 2, 3, -1] * 20


def test_labels_are_numbered_as_in_a_plain_loop():
    numbers = {}
    PreloadedDataset(NAMES[::-1], lambda name: numbers.setdefault(name, len(numbers)))
    assert list(numbers) == NAMES[::-1][:5]


@pytest.mark.parametrize(
    "load", [Flip(random.random, 0), Flip(drawing_by(None), 0), Flip(np.random.rand, 1), seeded]
)
def test_the_generators_are_left_as_a_plain_loop_leaves_them(load):
    def after(build):
        seeded(1234)
        return list(build()), random.random(), np.random.rand(), torch.rand(1)

    expected = after(lambda: map(load, range(30)))
    assert_same(after(lambda: PreloadedDataset(range(30), load)), expected)


def test_frozen_samples_are_those_of_a_plain_loop():
    random.seed(3)
    expected = [random.random() for _ in range(9)]
    random.seed(3)
    assert list(PreloadedDataset(range(9), lambda row: random.random(), freeze=True)) == expected


def test_make_may_build_random_data():
    for make in (
        lambda: torch.utils.data.TensorDataset(torch.rand(9)),
        lambda: iter(torch.rand(9)),
    ):
        assert len(PreloadedDataset.build_once(make)) == 9


class Holding(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


@dataclasses.dataclass
class Box:
    values: list


@pytest.mark.parametrize("wrap", [list, Holding, pd.DataFrame])
def test_a_load_may_edit_its_row_in_place(wrap):
    def load(row):
        row["x"] /= 2
        row["box"].values.append(0)
        return row["x"], len(row["box"].values), row.pop("file").read()

    rows = [{"x": np.full(2, 2.0 * n), "box": Box([]), "file": io.BytesIO(b"a")} for n in range(9)]
    expected = [(np.full(2, float(n)), 1, b"a") for n in range(9)]
    assert_same(list(PreloadedDataset(wrap(rows), load)), expected)


def test_a_row_that_fails_now_and_then_is_no_sign_of_a_state():
    calls = itertools.count()
    assert list(PreloadedDataset(range(5), lambda row: row // (next(calls) != 1))) == [*range(5)]


def test_with_workers_load_never_runs_in_the_parent():
    calls = []
    assert list(PreloadedDataset(range(9), calls.append, num_workers=2)) == [None] * 9
    assert not calls


def test_workers_that_would_each_number_the_labels_are_refused():
    numbers = {}
    with pytest.raises(ValueError, match=f"numbered as they are met{ADVICE}"):
        PreloadedDataset(NAMES, lambda name: numbers.setdefault(name, len(numbers)), num_workers=2)


def test_a_load_that_holds_a_lock_passes():
    lock = threading.Lock()
    assert list(PreloadedDataset(range(3), lambda row: row + lock.locked(), threads=2)) == [0, 1, 2]


FRAME = pd.DataFrame({"x": np.repeat(np.arange(50.0), 40), "name": NAMES * 20})
DEPENDENT = {
    "the mean": lambda rows: {"y": rows["x"] - rows["x"].mean()},
    "the maximum": lambda rows: {"y": rows["x"] / (1 + rows["x"].max())},
    "a mean that moves little": lambda rows: {"y": 100 + rows["x"] - rows["x"].mean() / 100},
    "codes": lambda rows: {"y": rows["name"].astype("category").cat.codes},
    "positions": lambda rows: {"y": np.arange(len(rows))},
    "padding": lambda rows: {"y": np.zeros((len(rows), int(rows["x"].max())))},
    "noise": lambda rows: {"y": rows["x"] + np.random.rand(len(rows))},
}


@pytest.mark.parametrize("case", DEPENDENT)
def test_a_batched_load_whose_rows_depend_on_each_other_is_refused(case):
    with pytest.raises(ValueError, match=rf"row \d+.*\['y'\] differs{ADVICE}"):
        PreloadedDataset(FRAME, DEPENDENT[case], batched=True)
    assert len(PreloadedDataset(FRAME, DEPENDENT[case], batched=True, freeze=True)) == len(FRAME)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batched_load_may_round_and_type_by_the_batch(dtype):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1, 512), torch.nn.Tanh(), torch.nn.Linear(512, 64)]
    model = torch.nn.Sequential(*layers).to(dtype).requires_grad_(False)

    def load(rows):
        y = model(torch.tensor(rows[["x"]].to_numpy()).to(dtype)).float()
        y *= 1 + torch.finfo(dtype).eps * (len(rows) > 2)  # whatever this processor does
        label = rows["name"].map({"cat": 0, "dog": 1, "eel": 2})
        return {"y": y, "first": y[:, 0], "label": label, "name": rows["name"].to_numpy(str)}

    assert len(PreloadedDataset(FRAME, load, batched=True)) == len(FRAME)


def outcome(*arguments, **options):
    try:
        return len(PreloadedDataset(*arguments, **options))
    except ValueError as error:
        return str(error)
    finally:
        torch.distributed.barrier()


def on_one_of_two_ranks(rank, cache):
    def numbering():
        numbers = {}
        return lambda name: (name, numbers.setdefault(name, len(numbers)))

    def scaled(factor):
        return lambda row: row * factor

    fold = partition(NAMES, shuffle=False)
    own = dict.fromkeys(fold, 1)
    names = NAMES[:50] + NAMES[49::-1]
    modes = [{"fold": fold}, {"shared": True}, {"max_errors": 1}, *[{"cache": cache}] * 2]
    refused = [outcome(names, numbering(), **mode) for mode in modes]
    if rank == 0:
        PreloadedDataset(range(100), scaled(7))
    refused.append(outcome(range(100), lambda row: (0, (row + 0.5) * (1 + rank / 200))))
    passed = [
        outcome(range(100), scaled(2)),
        outcome(range(100), own.__getitem__, fold=fold),
        outcome(range(100), lambda row: (f"/disk{rank}/{row}", row / 3 * (1 + 1e-7 * rank))),
        outcome(NAMES, numbering(), freeze=True),
    ]
    return refused, passed


def test_labels_that_ranks_number_differently_are_refused(tmp_path):
    (refused, passed), (others, passed_too) = on_ranks(2, on_one_of_two_ranks, tmp_path)
    for outcome_of_a_rank in refused[:5] + others[:5]:
        assert re.search(rf"row \d+ .*: sample\[1\] differs{ADVICE}", outcome_of_a_rank)
    differing = rf"row \d+ on rank . than on rank .: sample\[1\] differs{ADVICE}"
    assert re.search(differing, f"{refused[5]} {others[5]}")
    assert passed == passed_too == [50] * 4
