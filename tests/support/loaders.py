"""The two checks that every kind of loader must pass: equality with stock, and resuming."""

import json

import numpy as np
import torch

from partition import FoldLoader
from support.data import assert_same

EPOCHS = 3


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)


def set_epoch(loader, epoch):
    """Tell any loader its epoch, as a training loop would."""
    if isinstance(loader, FoldLoader):
        return loader.set_epoch(epoch)
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return sampler.set_epoch(epoch) if hasattr(sampler, "set_epoch") else None


def train(loader, first=0, epochs=EPOCHS):
    """Yield each step's epoch and batch, and a number drawn as dropout would."""
    for epoch in range(first, epochs):
        set_epoch(loader, epoch)
        for batch in loader:
            yield epoch, batch, torch.rand(1)


def assert_like_stock(build, build_stock, epochs=EPOCHS, random_seed=0):
    """Both loaders give the same batches, and leave the same random numbers to the model."""
    found = []
    for make in (build, build_stock):
        seed(random_seed)
        loader = make()
        found.append((list(train(loader, epochs=epochs)), len(loader), torch.rand(1)))
    assert_same(*found)


def assert_resumes(build, every_step=False, build_later=None, random_seed=0):
    """A new loader goes on exactly from a state. Return the whole run's steps and states."""
    seed(random_seed)
    loader, steps, states, generators = build(), [], [], []
    for step in train(loader):
        steps.append(step)
        states.append(json.dumps(loader.state_dict()))
        generators.append((torch.get_rng_state(), np.random.get_state()))
    length = len(steps) // EPOCHS
    for step in range(len(steps)) if every_step else sorted({0, length - 1, length + 1}):
        loader, state = (build_later or build)(), json.loads(states[step])
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        torch.set_rng_state(generators[step][0])
        np.random.set_state(generators[step][1])
        assert_same(list(train(loader, state["epoch"])), steps[step + 1 :])
    return steps, states
