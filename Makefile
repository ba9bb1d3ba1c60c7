PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml $(wildcard dynamo_mm/kernels/cpu/csrc/*.cpp dynamo_mm/kernels/cpu/csrc/*/*)
# These start many processes, so they take turns. The other folders run beside them.
SERVER_TESTS := $(addprefix tests/,control deploy parallel)
TEST_FOLDERS := $(patsubst %/,%,$(wildcard tests/[a-z]*/))
OTHER_TESTS := $(filter-out $(SERVER_TESTS),$(TEST_FOLDERS))
QUICK_TESTS := $(addprefix tests/,config router engine/test_scheduling.py engine/test_block_pool.py)

# What a server imports as it starts.
START_UP := dynamo_mm.cli.serve, dynamo_mm.engine.torch_engine, dynamo_mm.api.app, \
	dynamo_mm.transfer.object_store, transformers.models.smolvlm.processing_smolvlm

# Compiling every installed module would take minutes, so each is compiled when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

# Without a GPU, torch's CPU build saves most of the install. Where it cannot be had, PyPI's is used.
TORCH_INDEX ?= $(if $(shell command -v nvidia-smi),,https://download.pytorch.org/whl/cpu)

.PHONY: install serve lint quick test test-servers test-others

install: .venv/installed

serve: install
	exec $(BIN)/dynamo-mm serve --prefill 1 --decode 1 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint
	$(BIN)/pytest -q $(QUICK_TESTS)

test: install
	$(MAKE) --jobs 2 --keep-going test-servers lint test-others

test-servers: install
	$(BIN)/pytest -q $(SERVER_TESTS)

test-others: install
	$(BIN)/pytest -q $(OTHER_TESTS)

.venv/installed: $(SOURCES)
	$(PYTHON) -m venv --upgrade-deps .venv
ifneq ($(TORCH_INDEX),)
# From that index alone: another's torchvision would not load beside its torch.
	PIP_CONFIG_FILE=/dev/null $(BIN)/pip --isolated install --no-compile --retries 0 \
		--index-url $(TORCH_INDEX) torch torchvision || echo "Installing torch from PyPI instead"
endif
	$(BIN)/pip install --no-compile --editable '.[dev]'
	$(BIN)/python -c 'import $(START_UP)'
	touch $@
