# This workflow has never run. Only `.ci/full workflow` has checked it, with a linter.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/run
      - uses: actions/upload-artifact@v6
        with:
          name: site
          path: build/site
          if-no-files-found: error

  # Nothing is published.
  dist:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: make dist
        shell: bash -el {0}
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist
          if-no-files-found: error

  # Each system builds the clone with what it has, and also tests the wheel that users would get.
  systems:
    needs: dist
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        source: [clone, wheel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: matrix.source == 'clone'
        run: pip install .
      - if: matrix.source == 'wheel'
        uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist
      - if: matrix.source == 'wheel'
        run: pip install --no-index --no-deps --only-binary=keras_rnn --find-links dist keras_rnn
      # The package is there already, so this adds only what it and its tests need.
      - run: pip install --no-index --no-deps keras_rnn && pip install "keras_rnn[test]"
      # Without the sources, only the installed package can be imported.
      - run: rm -r keras_rnn
      - run: "keras-rnn info | grep -E '^default layer: .*: fused'"
      - run: pytest -n auto -q --tier integration tests/*/ tests/test_files.py tests/test_locks.py
      - run: KERAS_BACKEND=jax pytest -n auto -q --tier integration tests/layers tests/backends/test_jax.py
      - run: KERAS_BACKEND=torch pytest -n auto -q --tier integration tests/layers tests/backends/test_torch.py
