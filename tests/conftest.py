import fcntl
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

QUICK = (
    *("partition/", "cli/", "files/", "folds/", "release/", "tables/"),
    *("loading/test_dataset", "loading/test_guards", "loading/test_loader"),
    *("ranks/test_answers", "store/test_blocks", "store/test_padding"),
)
NOT_QUICK = "tables/test_remote", "tables/test_round_trip", "tables/test_web", "files/test_secrets"

# Nothing in the suite may look for a hub or for a cloud's credentials.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules earlier tests have imported, so
# a test's examples would depend on what ran before it in its worker.
assert callable(providers.is_local_module_file)
providers.is_local_module_file = lambda path: False

# A shell's background job ignores Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        path = item.nodeid.removeprefix("tests/")
        if path.startswith(QUICK) and not path.startswith(NOT_QUICK):
            item.add_marker("quick")


def pytest_collection_finish():
    gc.freeze()  # or each collection, here and in forked workers, walks all the frameworks


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Under xdist, let no other test run beside one that is marked `alone`."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    folder = Path(item.config.option.basetemp).parent
    with open(folder / "running.lock", "w") as running:
        with open(folder / "queue.lock", "w") as queue:  # or later tests would overtake it
            fcntl.flock(queue, fcntl.LOCK_EX)
            is_alone = item.get_closest_marker("alone")
            fcntl.flock(running, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            fcntl.flock(running, fcntl.LOCK_UN)  # a fork that lives on would keep it


@pytest.fixture
def linux():
    if sys.platform != "linux":
        pytest.skip("reads /proc")


@pytest.fixture
def write(tmp_path):
    """Write text or bytes exactly as given, and return the path."""

    def write(content, name="meta.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
