import contextlib
import importlib.util
import io
import json
import os
import re
import runpy
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from support.programs import ROOT, free_port, run, torchrun
from support.ranks import on_ranks

EXAMPLES = sorted(ROOT.glob("datasets/[a-z]*.py"))
NEEDS = {"wide_table": "lightning", "chats": "transformers"}
# The made-up chats hold 399 exchanges of 17 words and marks, and 200 ends, in blocks of 32.
SAMPLES = {"chats": (399 * 17 + 200) // 32}


def run_example(rank, name, world, port, arguments, apart):
    """Run a script in the environment that torchrun would give it.

    Return what it printed, and the batches that its model got in training.
    """
    if world > 1:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), GROUP_RANK=str(rank * apart))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="0")
    os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    path = ROOT / f"datasets/{name}.py"
    sys.argv, sys.path[:0] = [str(path), *map(str, arguments)], [str(path.parent)]
    training = importlib.import_module("_training")
    train, inputs = training.train, []

    def watched(model, loader):
        hook = model.register_forward_pre_hook(lambda _, given: inputs.append(given[0].numpy()))
        train(model, loader)
        hook.remove()

    training.train = watched
    with contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(str(path), run_name="__main__")
    return out.getvalue(), inputs


def example(name, world, *arguments, apart=False):
    """Return what the first rank printed, and the batches that the model got on all ranks."""
    if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
        pytest.skip(f"needs {NEEDS[name]}")
    job = name, world, free_port(), arguments, apart
    ranks = on_ranks(world, run_example, *job, group=False, frameworks=name in NEEDS)
    return ranks[0][0], [batch for _, inputs in ranks for batch in inputs]


def assert_learns(out, samples=200):
    losses = [float(loss) for loss in re.findall(rf"epoch \d: {samples} samples, loss (\S+)", out)]
    assert len(losses) == 3, out
    assert losses[2] < losses[0] / 2


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("name", [path.stem for path in EXAMPLES])
def test_an_example_trains_on_every_row(name, world):
    out, batches = example(name, world)
    if name == "wide_table":
        assert "epoch 2: 41 of 41 held-out rows right" in out
    else:
        assert_learns(out, SAMPLES.get(name, 200))
    if name == "images":
        assert "250 images, and 3 files left out" in out
        assert "50 of 50 held-out images right" in out
    if name == "chats":  # ranks whose tokenizers differed would use more numbers between them
        assert len(np.unique(np.concatenate(batches))) == 13 + 10 + 1  # words, digits, the end


def test_own_images_are_balanced_across_two_machines(tmp_path):
    for colour, count in {"black": 180, "white": 20}.items():
        (tmp_path / colour).mkdir()
        for number in range(count):
            Image.new("L", (5, 5), colour).save(tmp_path / colour / f"{number}.png")
    (tmp_path / "black/empty.png").touch()
    out, batches = example("images", 2, tmp_path, apart=True)
    assert_learns(out, 160)
    assert "200 images, and 1 files left out" in out
    assert "40 of 40 held-out images right" in out
    assert (np.concatenate(batches) > 0).mean() == pytest.approx(0.5, abs=0.08)


def test_own_texts_are_mixed_70_to_30_within_the_budget(tmp_path):
    for letter, count in {"a": 40, "b": 360}.items():
        (tmp_path / letter).write_text("".join(letter * (1 + n % 50) + "\n" for n in range(count)))
    out, batches = example("mixture", 2, tmp_path / "a", tmp_path / "b")
    assert_learns(out, 400)
    assert max(batch.size for batch in batches) <= 512
    first_letters = np.concatenate([batch[:, 1] for batch in batches])
    assert (first_letters == ord("a")).mean() == pytest.approx(0.7, abs=0.05)


def test_own_shards_give_each_sample_once_an_epoch(tmp_path):
    folder = tmp_path / "v1.0"
    folder.mkdir()
    for shard, keys in enumerate([range(5), range(5, 40)]):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for key in keys:
                Image.new("L", (8, 8), 6 * key).save(folder / f"{key}.jpg", quality=100)
                (folder / f"{key}.cls").write_text(f"{key // 20}\n")
                for name in (f"{key}.jpg", f"{key}.cls"):
                    archive.add(folder / name, f"v1.0/{name}")
    _, batches = example("shards", 2, tmp_path)
    keys = np.rint((np.concatenate(batches)[:, 0] + 0.5) * 255 / 6)
    assert sorted(keys) == sorted([*range(40)] * 3)


def test_own_chats_are_packed_by_an_own_tokenizer(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = ["user", ":", "<end>", *(f"w{n}" for n in range(64))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)})
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    chats = [{"messages": [{"role": "user", "content": word}]} for word in words[3:]]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, chats)))

    _, batches = example("chats", 2, tmp_path / "own.jsonl", tmp_path)
    blocks = np.array([[0, 1, 3 + n, 2] for n in range(64)]).reshape(-1, 32)
    assert sorted(np.concatenate(batches).tolist()) == sorted(blocks[:, :-1].tolist() * 3)


def test_own_tokens_give_every_window(tmp_path):
    np.save(tmp_path / "own.npy", np.arange(48, dtype=np.uint16))
    _, batches = example("windows", 2, tmp_path / "own.npy")
    windows = [[*range(start, start + 8)] for start in range(40)]
    assert sorted(np.concatenate(batches).tolist()) == sorted(windows * 3)


def test_an_example_runs_under_torchrun_itself():
    assert_learns(run(*torchrun(2), ROOT / "datasets/images.py"))


def test_the_examples_hide_no_module():
    assert not (ROOT / "datasets/__init__.py").exists()
    assert not {path.stem for path in EXAMPLES} & sys.stdlib_module_names
