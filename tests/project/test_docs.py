import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from support.data import assert_same
from support.programs import ROOT, run
from support.ranks import as_launched, in_process, on_machines, on_ranks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAMEWORKS = ("lightning", "accelerate", "transformers", "torchdata")


def fenced(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def blocks(page, language):
    return fenced(page.read_text(), language)


@pytest.fixture
def folder(tmp_path):
    """The files that the docs speak of."""
    random, labels = np.random.default_rng(0), np.arange(51) % 2
    table = pd.DataFrame(random.normal(size=(51, 2)), columns=["f0", "f1"]).assign(label=labels)
    table.to_csv(tmp_path / "table.csv", index=False)
    table.to_parquet(tmp_path / "table.parquet")
    meta = pd.DataFrame({"path": [f"{row}.npy" for row in range(51)], "label": labels})
    meta.to_csv(tmp_path / "meta.csv", index=False)
    meta[::7].assign(label=2).to_csv(tmp_path / "extra.csv", index=False)
    for path in meta["path"]:
        np.save(tmp_path / path, random.normal(size=4))
    for number in range(21):
        path = tmp_path / "images" / ("dog", "cat", "bird")[number % 3] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(4, 5, 3), dtype=np.uint8)).save(path)
    (tmp_path / "lines.txt").write_text("".join(f"{'ha' * (n % 9)}{n}!\n" for n in range(51)))
    reader = "import numpy\n\ndef read_record(row):\n    return numpy.load(row['path'])\n"
    (tmp_path / "readers.py").write_text(reader)
    return tmp_path


def run_page(rank, page, folder, is_launched):
    if is_launched:
        as_launched()
    os.environ.update(ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="")
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    script = Path(f"page{rank}.py")
    script.write_text("\n".join(blocks(page, "python")))
    return len(runpy.run_path(str(script)))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_of_a_page_runs_from_top_to_bottom(page, folder):
    if frameworks := page.name == "frameworks.md":
        for name in FRAMEWORKS:
            pytest.importorskip(name)
    else:
        assert in_process(run_page, page, folder, False)
    assert all(on_ranks(2, run_page, page, folder, True, frameworks=frameworks))


def recipe_batches(code, names):
    """Run one version of a recipe. Return the batches, or the file, that it leads to."""
    for name in ("loader", "validation", "rest"):
        names.pop(name, None)
    torch.manual_seed(0)
    exec(code, names)
    if "scores" in names:
        del names["scores"]
        return [Path("scores.csv").read_text() if names["rank"] == 0 else "on rank 0"]
    loader, epochs = names["loader"], []
    for epoch in range(2, 5) if "rest" in names else range(3):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        epochs.append(list(loader))
    return [*epochs, *(list(names[n]) for n in ("validation", "rest") if n in names)]


def compare_recipes(rank, folder):
    on_machines(rank, [0, 1, 1])
    os.chdir(folder)
    start, *recipes = (ROOT / "docs/recipes.md").read_text().split("\n## ")
    names = {}
    exec(*fenced(start, "python"), names)
    for recipe in recipes:
        assert re.search("Same (batches|file)", recipe)
        stock, ours = (recipe_batches(code, names) for code in fenced(recipe, "python"))
        ours_only = (
            bool(re.search("FoldLoader|CachedDataset", c)) for c in fenced(recipe, "python")
        )
        assert list(ours_only) == [False, True]
        assert all(stock), recipe
        try:
            assert_same(ours, stock)
        except (AssertionError, ValueError) as error:
            raise AssertionError(recipe) from error
    return len(recipes)


@pytest.mark.parametrize("world", [1, 3])
def test_both_versions_of_a_recipe_give_the_same_batches(folder, world):
    assert all(on_ranks(world, compare_recipes, folder, group=world > 1))


def test_the_commands_run_here_or_in_another_test(folder):
    pages = [page for page in PAGES if page.name != "clusters.md"]  # see clusters/test_recipes.py
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.splitlines()]
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[0] == "python":
            assert "per machine" in run(*words[1:], cwd=folder)
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        else:
            assert words == ["pip", "install", "."]  # see test_install.py


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_goes_unrun_and_no_link_is_dead(page):
    text = page.read_text()
    assert text.count("```") == 2 * len(blocks(page, "(?:python|sh|text)"))
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
