PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml $(wildcard dynamo_mm/kernels/csrc/*)
# These start many processes, so they take turns.
SERVER_TESTS := $(addprefix tests/,deploy hosts parallel scaling serving)
TEST_FOLDERS := $(sort $(patsubst %/,%,$(dir $(wildcard tests/*/test_*.py))))
OTHER_TESTS := $(filter-out $(SERVER_TESTS),$(TEST_FOLDERS))

.PHONY: install serve lint test

install: .venv/installed

serve: install
	exec $(BIN)/dynamo-mm serve --prefill 1 --decode 1 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two at a time, and each in a fresh process: one that runs every folder slows down manyfold.
test: lint
	printf '%s\n' '$(SERVER_TESTS)' $(OTHER_TESTS) | xargs -L 1 -P 2 $(BIN)/pytest -q

.venv/installed: $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/python -m compileall -q dynamo_mm router workers
	touch $@
