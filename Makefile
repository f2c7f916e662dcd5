PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-frameworks test-cluster lint

demo: .venv/.installed
	$(BIN)/loader-server demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not frameworks and not cluster"

test-frameworks: .venv/.installed-dev
	$(BIN)/pytest -m frameworks

test-cluster: .venv/.installed-dev
	$(BIN)/pytest -m cluster

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	@# pip would compile on one core. Some packages hold files that are not meant to compile.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib loader_server client protos || true
	touch $@ .venv/.installed
