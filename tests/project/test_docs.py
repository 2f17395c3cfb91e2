import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support.programs import ROOT, run
from support.ranks import as_launched, in_process, on_ranks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAMEWORKS = ("lightning", "accelerate", "transformers", "torchdata")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def folder(tmp_path):
    """The files that the docs speak of."""
    random, labels = np.random.default_rng(0), np.arange(51) % 2
    table = pd.DataFrame(random.normal(size=(51, 2)), columns=["f0", "f1"]).assign(label=labels)
    table.to_csv(tmp_path / "table.csv", index=False)
    meta = pd.DataFrame({"path": [f"{row}.npy" for row in range(51)], "label": labels})
    meta.to_csv(tmp_path / "meta.csv", index=False)
    for path in meta["path"]:
        np.save(tmp_path / path, random.normal(size=4))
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
    if page.name == "frameworks.md":
        for name in FRAMEWORKS:
            pytest.importorskip(name)
    else:
        assert in_process(run_page, page, folder, False)
    assert all(on_ranks(2, run_page, page, folder, True))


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
