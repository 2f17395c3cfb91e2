PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGE := $(VENV)/.package
READY := $(VENV)/.ready
VISION := .venv-vision
WORKERS ?= 2
# A file stays on one worker, since its tests may share one launch of ranks.
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile

.PHONY: demo test test-quick test-gpu test-vision lint bench

demo: $(PACKAGE)
	$(BIN)/python -m partition demo

test: $(READY)
	$(PYTEST)

test-quick: $(READY)
	$(PYTEST) -m quick

test-gpu: $(READY)
	$(BIN)/python -m pytest tests/gpu

test-vision: $(VISION)/.ready
	$(VISION)/bin/python -m pytest tests/vision

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict partition benchmarks
	$(BIN)/mypy --strict datasets/*.py

# make bench ARGS=--quick, or ARGS="parquet cache" for some of the sections
bench: $(VENV)/.alternatives
	$(BIN)/python -m benchmarks $(ARGS)

# The package and its dependencies alone. A constraint may name no extra.
$(PACKAGE): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	sed 's/\[.*\]//' requirements-dev.txt > $(VENV)/constraints.txt
	$(BIN)/python -m pip install --quiet -c $(VENV)/constraints.txt -e .
	touch $@

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $(PACKAGE) $@

$(VENV)/.alternatives: benchmarks/requirements.txt $(READY)
	$(BIN)/python -m pip install --quiet --no-deps -r benchmarks/requirements.txt
	touch $@

# torchvision does not load beside the CPU build of torch.
$(VISION)/.ready: requirements-vision.txt pyproject.toml
	$(PYTHON) -m venv $(VISION)
	$(VISION)/bin/python -m pip install --quiet -r requirements-vision.txt -e .
	touch $@
