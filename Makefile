PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-gpu lint bench

demo: $(READY)
	$(BIN)/python -m partition demo

test: $(READY)
	$(BIN)/python -m pytest

test-gpu: $(READY)
	$(BIN)/python -m pytest tests/gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict partition benchmarks
	$(BIN)/mypy --strict datasets/*.py

# make bench ARGS=--quick, or ARGS="parquet cache" for some of the sections
bench: $(VENV)/.alternatives
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

$(VENV)/.alternatives: benchmarks/requirements.txt $(READY)
	$(BIN)/python -m pip install --quiet --no-deps -r benchmarks/requirements.txt
	touch $@
