PYTHON ?= python3
BIN := .venv/bin
QUICK := --quick-compile
PARALLEL := -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo test lint docs bench sweep figures

demo: .venv/core
	$(BIN)/python examples/demo.py

test: .venv/test
	$(BIN)/python -m pytest $(QUICK) $(PARALLEL)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jaxstat
	$(BIN)/lint-imports

docs: .venv/docs
	$(BIN)/mkdocs build

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

sweep: .venv/bench
	$(BIN)/python -m benchmarks.sweep $(ARGS)

figures: .venv/test
	cd docs/figures && ../../$(BIN)/python ../draw_figures.py
	$(BIN)/python examples/coverage.py 16000 docs/figures/coverage.png

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/test .venv/lint .venv/docs .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(@F)]'
	touch $@
