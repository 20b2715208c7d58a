PYTHON ?= python3
BIN := .venv/bin

.PHONY: install train test slow-test lint wheel-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

train: install
	$(BIN)/python train.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not slow" $(ARGS)

slow-test: install
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m slow $(ARGS)

wheel-check: install
	bash .ci/check-wheel
