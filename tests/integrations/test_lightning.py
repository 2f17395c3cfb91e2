import json
from collections import defaultdict
from pathlib import Path

import pytest

from support.data import sampler_rows
from support.programs import run

pytest.importorskip("lightning")

SCRIPT = Path(__file__).with_name("programs") / "lightning_job.py"
COUNT, BATCH, STEPS = 23, 4, 3


def launched(strategy):
    """Return a fixture that runs the script once, and gives each rank's rows by scenario."""

    @pytest.fixture(scope="module", name=strategy)
    def fixture(tmp_path_factory):
        folder = tmp_path_factory.mktemp(strategy)
        run(SCRIPT, strategy, cwd=folder)
        ranks = [defaultdict(lambda: defaultdict(list)) for _ in range(2)]
        for rank, notes in enumerate(ranks):
            for line in (folder / f"seen-{rank}.jsonl").read_text().splitlines():
                name, key, values = json.loads(line)
                notes[name][key] += values
        return ranks

    return fixture


ddp, ddp_spawn = map(launched, ["ddp", "ddp_spawn"])


@pytest.fixture
def fabric(ddp):
    """Fabric runs after Trainer, in the same processes."""
    return [
        {name.removeprefix("fabric "): notes[name] for name in notes if "fabric " in name}
        for notes in ddp
    ]


@pytest.fixture
def seen(request):
    return request.getfixturevalue


@pytest.mark.parametrize(
    ("strategy", "mode"), [("ddp", "folds"), ("ddp", "own class"), ("fabric", "folds")]
)
def test_a_fold_is_trained_on_whole_and_reshuffled(seen, strategy, mode):
    for rank, notes in enumerate(seen(strategy)):
        fold, epochs = sampler_rows(COUNT, rank, 2), [notes[mode][f"epoch {n}"] for n in range(3)]
        assert epochs[0] == fold
        assert all(sorted(rows) == sorted(fold) for rows in epochs)
        assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("mode", ["exchange", "shared"])
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "fabric"])
def test_every_epoch_has_the_samplers_order(seen, strategy, mode):
    for rank, notes in enumerate(seen(strategy)):
        for epoch in range(3):
            assert notes[mode][f"epoch {epoch}"] == sampler_rows(COUNT, rank, 2, epoch)


@pytest.mark.parametrize(
    ("strategy", "mode"),
    [("ddp", "folds"), ("ddp", "shared"), ("ddp", "own class"), ("ddp_spawn", "exchange")],
)
def test_validation_and_prediction_see_the_fold_in_order(seen, strategy, mode):
    for rank, notes in enumerate(seen(strategy)):
        dealt, real = sampler_rows(COUNT, rank, 2, shuffle=mode != "shared"), 12 - rank
        rows = dealt[:real] if mode == "own class" else sorted(dealt[:real])
        assert (notes[mode]["predict"], notes[mode]["validate"]) == (rows, rows + dealt[real:])


@pytest.mark.parametrize("mode", ["folds", "exchange", "shared"])
@pytest.mark.parametrize(("strategy", "step"), [("ddp", 3), ("ddp", 4), ("ddp", 6), ("fabric", 4)])
def test_a_checkpoint_goes_on_with_the_next_batch(seen, strategy, step, mode):
    for notes in seen(strategy):
        whole, resumed = notes[mode], notes[f"{mode} from step {step}"]
        for epoch in range(3):
            done = max(0, step - epoch * STEPS) * BATCH
            assert resumed[f"epoch {epoch}"] == whole[f"epoch {epoch}"][done:]


@pytest.mark.parametrize("strategy", ["ddp", "fabric"])
def test_an_injected_sampler_is_refused(seen, strategy):
    for notes in seen(strategy):
        assert list(notes["stock loader"]) == ["error"]
        assert "Use FoldLoader(dataset)" in notes["stock loader"]["error"][0]


def test_overfit_batches_is_refused_rather_than_split(seen):
    for notes in seen("ddp"):
        assert list(notes["overfit"]) == ["error"]


def test_a_dataset_built_before_ddp_starts_its_ranks_raises(tmp_path):
    assert "in Lightning, in setup()" in run(SCRIPT, "early", cwd=tmp_path, succeeds=False)
    assert not list(tmp_path.glob("seen-*"))


def test_a_dataset_built_before_ddp_spawn_starts_its_ranks_raises(ddp_spawn):
    assert "Build the dataset once the ranks exist" in ddp_spawn[0]["early"]["error"][0]
    assert not any(notes["early"]["epoch 0"] for notes in ddp_spawn)
