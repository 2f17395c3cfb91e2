import re
import shutil
import subprocess

import pytest

from support.programs import ROOT, run

pytest.importorskip("setuptools", "77")
PIP = ("-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")


def files(folder):
    package = folder / "partition"
    found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder): path.read_bytes() for path in found}


@pytest.mark.alone  # a rank's share of torch's pages changes as other processes come and go
def test_the_demo_runs_when_installed_from_a_wheel_or_a_git_url(tmp_path):
    clone, from_wheel, from_git = (tmp_path / name for name in ("clone", "wheel", "git"))
    for name in ("partition", "datasets"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        subprocess.run([*git, *words], check=True, capture_output=True, timeout=60)

    run(*PIP, "install", *OFFLINE, "--target", from_git, f"git+{clone.as_uri()}")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, clone)
    run(*PIP, "install", *OFFLINE, "--target", from_wheel, *tmp_path.glob("*.whl"))
    assert files(from_wheel) == files(from_git) == files(ROOT)
    assert not (from_wheel / "datasets").exists()

    out = run("-m", "partition", "demo", cwd=from_wheel)  # the working folder is searched first
    rows = re.findall(r"^(\S.*?) +(\d+) MB .* ([\d.]+)% *(\w*)$", out, re.M)
    full, folds, exchange = ((int(ram), float(score), same) for _, ram, score, same in rows)
    assert max(folds[0], exchange[0]) < full[0] / 2
    assert min(full[1], folds[1]) > 94
    assert (exchange[1:], folds[2]) == ((full[1], "yes"), "no")
