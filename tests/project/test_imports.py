import ast

import pytest

from support.programs import ROOT, run

BELOW_DISK = {"_system", "_order", "_store", "_io", "_sources"}
BELOW_LOAD = BELOW_DISK | {"_peers", "_comm", "_frameworks", "_disk", "_memo"}
MAY_IMPORT = {
    "_system": set(),
    "_order": {"_system"},
    "_store": {"_system"},
    "_io": {"_system"},
    "_peers": {"_system", "_order"},
    "_comm": {"_system", "_order", "_peers", "_store"},
    "_frameworks": {"_system", "_order", "_peers"},
    "_sources": {"_system", "_order", "_store", "_io"},
    "_disk": BELOW_DISK,
    "_memo": {"_system", "_store", "_disk"},
    "_load": BELOW_LOAD,
    "_serve": BELOW_LOAD | {"_load"},
    "integrations": BELOW_LOAD | {"_load", "_serve"},
    "_cli": BELOW_LOAD | {"_load", "_serve"},
    "_legacy": BELOW_LOAD | {"_load", "_serve"},
}
FRAMEWORKS = {"lightning", "pytorch_lightning", "accelerate", "transformers", "torchdata"}


def imports(node, is_lazy=False):
    """Yield each module that the code imports, and whether it does so inside a function."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, is_lazy) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level
        yield from ((f"{node.module}.{alias.name}", is_lazy) for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child, is_lazy or isinstance(node, ast.FunctionDef))


def test_every_package_has_its_place():
    packages = {path.parent.name for path in ROOT.glob("partition/*/__init__.py")}
    assert packages == set(MAY_IMPORT)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    for file in ROOT.glob(f"partition/{package}/**/*.py"):
        for module, is_lazy in imports(ast.parse(file.read_text())):
            top, other, *_ = *module.split("."), None
            allowed = {package, *MAY_IMPORT[package], *(["_legacy"] if is_lazy else [])}
            assert top != "partition" or other in allowed, f"{file} imports {module}"
            assert top not in FRAMEWORKS or package == "integrations", f"{file} imports {module}"


def test_importing_the_package_imports_no_extra_and_nothing_for_old_data():
    loaded = set(run("-c", "import partition, sys; print(*sys.modules)", cwd=ROOT).split())
    assert "torch" in loaded
    readers = {"PIL", "h5py", "cv2", "soundfile", "tifffile", "nibabel", "torchvision"}
    assert not loaded & (FRAMEWORKS | readers | {"datasets", "partition._legacy"})
