PYTHON ?= python3
BIN := .venv/bin
KERNEL_FILES := $(shell find keras_rnn/kernel/csrc -type f)
CXX_FILES := $(KERNEL_FILES) $(wildcard tests/native/*.h tests/native/*.cc examples/*.c .ci/*.c \
	keras_rnn/deploy/source/*.c)
RELEASE ?= $(CURDIR)/.venv-release

.PHONY: demo quick test backends lint docs benchmark dist library

demo: .venv/package.installed
	$(BIN)/keras-rnn train

quick: .venv/test.installed
	$(BIN)/pytest -n 2 -q --tier quick

test: .venv/test.installed
	$(BIN)/pytest -n 2 -q --tier integration

TIER ?= integration
ON_BACKEND = $(BIN)/pytest -n 2 -q --tier $(TIER)
CELLS = tests/backends/test_compiled_cells.py tests/backends/test_demanding_cells.py tests/generation \
	tests/deploy/test_freeze_generated.py tests/deploy/test_delay.py tests/deploy/test_spectra.py
# XLA never frees what it compiles, so all of these tests would use up the memory, and Linux's
# 65,530 mappings for a process. The release's tier starts new processes for each file.
FOR_FILES = xargs $(if $(filter release,$(TIER)),-n 1)

backends: .venv/test.installed
	KERAS_BACKEND=torch $(ON_BACKEND) tests/layers tests/backends/test_torch*.py $(CELLS)
	KERAS_BACKEND=jax $(ON_BACKEND) tests/layers tests/backends/test_jax.py $(CELLS)
	echo tests/layers/test_*.py tests/cells/test_cells.py | KERAS_RNN_TEST_XLA=1 $(FOR_FILES) $(ON_BACKEND)

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# With ruff on the PATH, long signatures get a line for each argument.
docs: .venv/docs.installed
	$(BIN)/python website/assemble.py
	PATH="$(CURDIR)/$(BIN):$$PATH" TF_CPP_MIN_LOG_LEVEL=3 zensical build --clean --strict
	@echo "To read and search it: $(BIN)/python -m http.server -b 127.0.0.1 -d build/site"

benchmark: .venv/benchmarks.installed
	$(BIN)/python benchmarks/whole_programs.py

# For C and C++ programs; it needs no Python.
library:
	cmake -S . -B build/library
	+cmake --build build/library

# PLATFORMS=win-amd64 builds only that wheel.
dist: $(RELEASE)/installed
	PATH="$(RELEASE)/bin:$(RELEASE)/llvm/bin:$$PATH" python toolchain/dist.py $(PLATFORMS)

$(RELEASE)/installed:
	$(PYTHON) -m venv "$(RELEASE)"
	"$(RELEASE)/bin/pip" install --quiet --upgrade auditwheel build cmake ninja numpy setuptools ziglang==0.17.1
	micromamba create --quiet --yes --prefix "$(RELEASE)/llvm" --override-channels \
	  --channel conda-forge llvm-tools
	touch $@

# Without `compat`, a script beside a clone named keras_rnn would import that folder as the package.
INSTALL = $(BIN)/pip install --quiet --config-settings editable_mode=compat --editable

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Also rebuilds the kernel after a change to its sources.
.venv/package.installed: setup.cfg setup.py CMakeLists.txt $(KERNEL_FILES) | $(BIN)/python
	@echo "Installing the packages and compiling the kernel, which takes a few minutes."
	$(INSTALL) .
	touch $@

.venv/%.installed: setup.cfg | .venv/package.installed
	$(INSTALL) ".[$*]"
	touch $@
