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

# A local version, so that pip takes the CPU build from wherever it finds one, and never another.
CPU_TORCH := torch==2.13.0+cpu
# Wheels carry these, which nothing here uses: CUDA kernels for experts, and C++ tests and headers.
UNUSED := nixl_ep_cu13 torch/test torch/include torch/bin/test_*

.PHONY: install install-dev serve lint quick test test-servers test-others wheel

install: .venv/installed$(EXTRAS)

install-dev: .venv/has-test-tools

serve: install
	exec $(BIN)/dynamo-mm serve --prefill 1 --decode 1 $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint
	$(BIN)/pytest -q $(QUICK_TESTS)

test: install-dev
	$(MAKE) --jobs 2 --keep-going test-servers lint test-others

test-servers: install-dev
	$(BIN)/pytest -q $(SERVER_TESTS)

test-others: install-dev
	$(BIN)/pytest -q $(OTHER_TESTS)

# Built from a source archive, so that nothing stale gets in. auditwheel refuses one without kernels.
wheel: build/tools/bin/auditwheel
	rm -rf build/wheel
	build/tools/bin/pyproject-build --outdir build/wheel
	build/tools/bin/abi3audit --strict build/wheel/*.whl
	PATH="$(CURDIR)/build/tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

build/tools/bin/auditwheel:
	$(PYTHON) -m venv build/tools
	build/tools/bin/pip install --no-compile abi3audit auditwheel build patchelf

.venv/installed$(EXTRAS): $(SOURCES)
	$(PYTHON) -m venv --upgrade-deps .venv
ifneq ($(TORCH_INDEX),)
	$(BIN)/pip -qq show torch || $(BIN)/pip install --no-compile --no-deps --retries 0 \
		--index-url $(TORCH_INDEX) $(CPU_TORCH) || echo "Installing torch from PyPI instead"
endif
	$(BIN)/pip install --no-compile --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	cd .venv/lib/python*/site-packages && rm -rf $(UNUSED)
	$(BIN)/python -c 'import $(START_UP)'
	touch $@

# The tests' oracle needs torchvision, which loads only beside a torch from the same index.
.venv/has-test-tools: $(SOURCES)
	$(PYTHON) -m venv --upgrade-deps .venv
	$(BIN)/pip -qq show torchvision || $(BIN)/pip uninstall --yes torch
ifneq ($(TORCH_INDEX),)
	PIP_CONFIG_FILE=/dev/null $(BIN)/pip --isolated install --no-compile --retries 0 \
		--index-url $(TORCH_INDEX) torch torchvision || echo "Installing torch from PyPI instead"
endif
	$(BIN)/pip install --no-compile --editable '.[dev]'
	$(BIN)/python -c 'import $(START_UP)'
	touch .venv/installed $@
