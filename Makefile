# Each target first makes .venv, if it is missing or pyproject.toml has changed.
PYTHON ?= python$(file <.python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test lint install

run: $(INSTALLED)
	$(BIN)/python launch.py

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadgroup

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(INSTALLED)

$(INSTALLED): pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
