PYTHON ?= python3
BIN := .venv/bin
KERNEL_FILES := $(shell find keras_rnn/kernel/csrc -type f)
CXX_FILES := $(KERNEL_FILES) $(wildcard tests/native/*.h tests/native/*.cc)
CONDA ?= micromamba
RELEASE ?= $(CURDIR)/.venv-release
ARCH := $(shell uname -m)
CONDA_ARCH := $(subst x86_64,64,$(ARCH))
RELEASE_CXX := $(RELEASE)/toolchain/bin/$(ARCH)-conda-linux-gnu-g++

.PHONY: demo quick test lint benchmark dist

demo: .venv/package.installed
	$(BIN)/keras-rnn train

quick: .venv/test.installed
	$(BIN)/pytest -n 2 -q -m "not slow and not exhaustive"

test: .venv/test.installed
	$(BIN)/pytest -n 2 -q -m "not exhaustive"

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

benchmark: .venv/benchmarks.installed
	$(BIN)/python benchmarks/run.py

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
