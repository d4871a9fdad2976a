PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run ui test test-slow lint install

run: install
	$(BIN)/python sweeps/sheaformer_grid.py $(ARGS)

# `mlflow ui` with its telemetry off, and without the helper processes that make it slow to start.
ui: install
	MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI= \
	MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false $(BIN)/mlflow ui --workers 1 $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

test-slow: install
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt .python-version
	@command -v $(PYTHON) > /dev/null || { echo "tagray needs $(PYTHON). Install it, or give its path: make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
