PYTHON ?= python3
BIN := .venv/bin
KERNEL_FILES := $(shell find keras_rnn/kernel/csrc -type f)
CXX_FILES := $(KERNEL_FILES) $(wildcard tests/native/*.h tests/native/*.cc examples/*.c)
CONDA ?= micromamba
RELEASE ?= $(CURDIR)/.venv-release
ARCH := $(shell uname -m)
CONDA_ARCH := $(subst x86_64,64,$(ARCH))
RELEASE_CXX := $(RELEASE)/toolchain/bin/$(ARCH)-conda-linux-gnu-g++

.PHONY: demo quick test backends lint docs benchmark dist library

demo: .venv/package.installed
	$(BIN)/keras-rnn train

quick: .venv/test.installed
	$(BIN)/pytest -n 2 -q -m "not slow and not exhaustive"

test: .venv/test.installed
	$(BIN)/pytest -n 2 -q -m "not exhaustive"

ONE_IN ?= 20
ON_BACKEND = $(BIN)/pytest -n 2 -q --one-in $(ONE_IN) $(if $(filter 1,$(ONE_IN)),,-m "not exhaustive") tests/layers
# XLA never frees what it compiles, and crashes at Linux's limit of 65,530 mappings in a process.
XLA_PARTS = $(if $(filter 1,$(ONE_IN)),1/4 2/4 3/4 4/4,1/1)

backends: .venv/test.installed
	KERAS_BACKEND=torch $(ON_BACKEND) tests/backends/test_torch.py
	KERAS_BACKEND=jax $(ON_BACKEND) tests/backends/test_jax.py
	for part in $(XLA_PARTS); do \
		KERAS_RNN_TEST_XLA=1 $(ON_BACKEND) tests/compiler/test_cells.py --part $$part || exit; \
	done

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

# For C and C++ programs; it needs no Python. The flags and their reasons are those of setup.py.
SOURCES := keras_rnn/kernel/csrc
LIBRARY := build/library
KERNEL_FLAGS := -std=c++17 -O3 -ffp-contract=fast -fno-math-errno -fPIC -fvisibility=hidden -pthread
CORE := $(filter-out %/target.cc,$(wildcard $(addprefix $(SOURCES)/,*.cc program/*.cc frozen/*.cc)))
WIDER_TARGETS = $(if $(filter x86_64-%,$(shell $(CXX) -dumpmachine)),avx2 avx512)
FLAGS_avx2 := -mavx2 -mfma
FLAGS_avx512 := $(FLAGS_avx2) -mavx512f -mavx512dq
OBJECTS = $(CORE:$(SOURCES)/%.cc=$(LIBRARY)/objects/%.o) \
  $(patsubst %,$(LIBRARY)/objects/target-%.o,baseline $(WIDER_TARGETS))

library: $(LIBRARY)/libkeras_rnn.so $(LIBRARY)/keras_rnn.h

$(LIBRARY)/libkeras_rnn.so: $(OBJECTS)
	echo '{ global: keras_rnn_*; local: *; };' >$(LIBRARY)/objects/exports.map
	$(CXX) -shared -pthread $^ -Wl,-soname,$(@F),--version-script=$(LIBRARY)/objects/exports.map \
	  $(LDFLAGS) -o $@

$(LIBRARY)/keras_rnn.h: $(SOURCES)/keras_rnn.h
	mkdir -p $(@D) && cp $< $@

$(LIBRARY)/objects/target-%.o: $(KERNEL_FILES)
	@mkdir -p $(@D)
	$(CXX) $(KERNEL_FLAGS) -DKERAS_RNN_TARGET=$* $(FLAGS_$*) -c $(SOURCES)/target.cc -o $@

$(LIBRARY)/objects/%.o: $(SOURCES)/%.cc $(KERNEL_FILES)
	@mkdir -p $(@D)
	$(CXX) $(KERNEL_FLAGS) $(if $(WIDER_TARGETS),-DKERAS_RNN_X86_TARGETS) -c $< -o $@

# The wheel is built from the sdist, against glibc 2.17 and with the C++ library linked in.
# auditwheel refuses it if it needs anything newer, or if it has no kernel.
dist: $(RELEASE)/installed
	rm -rf dist build/release
	CXX="$(RELEASE_CXX)" LDFLAGS="-static-libstdc++ -s -specs=$(RELEASE)/specs" \
	  "$(RELEASE)/bin/python" -m build --outdir build/release
	PATH="$(RELEASE)/toolchain/bin:$$PATH" "$(RELEASE)/bin/auditwheel" repair --only-plat \
	  --plat manylinux_2_17_$(ARCH) --wheel-dir dist build/release/*.whl
	mv build/release/*.tar.gz dist

# With GCC's own specs, since conda's would write the toolchain's path into the kernel.
$(RELEASE)/installed:
	$(PYTHON) -m venv "$(RELEASE)"
	"$(RELEASE)/bin/pip" install --quiet auditwheel build
	$(CONDA) create --quiet --yes --prefix "$(RELEASE)/toolchain" --override-channels \
	  --channel conda-forge gxx_linux-$(CONDA_ARCH)=12 sysroot_linux-$(CONDA_ARCH)=2.17 patchelf
	"$(RELEASE_CXX)" -dumpspecs >"$(RELEASE)/specs"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Also rebuilds the kernel after a change to its sources.
.venv/package.installed: setup.cfg setup.py $(KERNEL_FILES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/%.installed: setup.cfg | .venv/package.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
