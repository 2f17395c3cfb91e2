import warnings

import pytest


@pytest.fixture(autouse=True)
def no_unexpected_guess():
    """A reader warns only about a real guess, so an ordinary file must pass in silence."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
