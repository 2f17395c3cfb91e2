"""A second iterator over a loader never spoils the state, or the epochs, of the first."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DistributedSampler

from partition import FoldLoader, PreloadedDataset, gather
from support.data import ids

COUNT = 60
orders = pytest.mark.parametrize("order", ["ours", "the user's"])


def build(order, **options):
    dataset = PreloadedDataset(range(COUNT), shared=True)
    if order == "ours":
        return FoldLoader(dataset, 2, shuffle=True, **options)
    return FoldLoader(dataset, 2, sampler=DistributedSampler(dataset, 1, 0), **options)


def rest_after(order, state):
    later = build(order)
    later.load_state_dict(state)
    return ids(later)


def stock_order(epoch):
    sampler = DistributedSampler(range(COUNT), 1, 0)
    sampler.set_epoch(epoch)
    return list(sampler)


@orders
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("steps", "looked"), [(1, 1), (1, 9), (3, 1), (20, 5), (20, None)])
def test_the_state_follows_the_pass_that_goes_on(order, workers, steps, looked):
    loader = build(order, num_workers=workers, worker_init_fn=int if workers else None)
    loader.set_epoch(1)
    training = iter(loader)
    seen = ids(islice(training, steps))
    ids(islice(loader, looked))
    seen += ids(islice(training, 2))
    assert seen + rest_after(order, loader.state_dict()) == stock_order(1)


@orders
@pytest.mark.parametrize(("steps", "looked"), [(1, 5), (1, None), (3, 1), (20, 5), (20, None)])
def test_a_state_that_two_passes_could_mean_is_refused(order, steps, looked):
    loader = build(order)
    training = iter(loader)
    ids(islice(training, steps))
    ids(islice(loader, looked))
    with pytest.raises(RuntimeError, match="Two iterators over this loader"):
        loader.state_dict()
    del training
    rest = stock_order(0)[2 * looked :] if looked else stock_order(1)
    assert rest_after(order, loader.state_dict()) == rest


@orders
def test_a_look_in_a_resumed_pass_is_not_taken_for_it(order):
    loader, first = build(order), build(order)
    seen = ids(islice(first, 20))
    loader.load_state_dict(first.state_dict())
    training = iter(loader)
    seen += ids(islice(training, 1))
    next(iter(loader))
    with pytest.raises(RuntimeError, match="Two iterators over this loader"):
        loader.state_dict()
    seen += ids(islice(training, 1))
    assert seen + rest_after(order, loader.state_dict()) == stock_order(0)


@orders
def test_an_iterator_that_is_kept_for_looks_is_in_the_way_only_until_the_next_batch(order):
    loader, seen = build(order), []
    looks = iter(loader)
    next(looks)
    for step, batch in enumerate(islice(loader, 25)):
        seen += batch.tolist()
        assert seen + rest_after(order, loader.state_dict()) == stock_order(0)
        if step % 8 == 7:
            next(looks)
            with pytest.raises(RuntimeError, match="Two iterators over this loader"):
                loader.state_dict()


@orders
def test_a_look_that_is_held_from_before_set_epoch_is_no_rival_at_the_end(order):
    loader = build(order)
    looks = iter(loader)
    next(looks)
    loader.set_epoch(0)
    assert ids(loader) == stock_order(0)
    assert rest_after(order, loader.state_dict()) == stock_order(1)


@orders
def test_no_step_after_a_whole_second_pass_has_a_wrong_state(order):
    loader, seen, refused = build(order), [], []
    for step, batch in enumerate(islice(loader, 25)):
        seen += batch.tolist()
        if step == 0:
            ids(loader)
        try:
            state = loader.state_dict()
        except RuntimeError:
            refused.append(step)
        else:
            assert seen + rest_after(order, state) == stock_order(0)
    assert refused == list(range(16))


@orders
@pytest.mark.parametrize("kind", ["in a cycle", "before set_epoch"])
def test_a_pass_that_was_left_is_no_rival(order, kind):
    loader = build(order)
    left = [iter(loader)]
    ids(islice(left[0], 20))
    if kind == "in a cycle":
        left.append(left)
        del left
    else:
        loader.set_epoch(0)
    seen = ids(islice(loader, 2))
    assert seen + rest_after(order, loader.state_dict()) == stock_order(0)


@orders
def test_two_passes_in_step_have_one_state(order):
    loader, seen = build(order), []
    for batch, _ in islice(zip(loader, loader, strict=True), 20):
        seen += batch.tolist()
        state = loader.state_dict()
    assert seen + rest_after(order, state) == stock_order(0)


def test_a_look_inside_an_epoch_keeps_neither_the_next_from_coming_nor_outputs_from_their_rows():
    loader = build("ours")
    for epoch in range(3):
        batches = []
        for batch in loader:
            batches.append(batch)
            if len(batches) == 4:
                next(iter(loader))
        assert ids(batches) == stock_order(epoch)
        assert gather(torch.cat(batches), loader).tolist() == list(range(COUNT))
