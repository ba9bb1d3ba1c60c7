PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml $(wildcard dynamo_mm/kernels/csrc/*)

.PHONY: install serve lint test

install: .venv/installed

serve: install
	exec $(BIN)/dynamo-mm serve --prefill 1 --decode 1 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

.venv/installed: $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/python -m compileall -q dynamo_mm router workers
	touch $@
