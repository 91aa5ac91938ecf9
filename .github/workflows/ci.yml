name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  linux:
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm
      options: --privileged # the tests make network namespaces
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run

  versions:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        environment: [3.12-2.6.0-conda, 3.13-2.8.0-conda, 3.14-2.10.0-conda, 3.14-2.16.0]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make test-matrix MATRIX=${{ matrix.environment }}

  macos:
    runs-on: macos-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: NANDBG_PROBE=native make demo | tee why.txt
      - run: grep -q 'div in LogBackward0' why.txt
      - run: make test-fast

  # The test suite forks its training processes, so only the demo runs here.
  windows:
    runs-on: windows-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: choco install make --no-progress
      - run: make demo PYTHON=python BIN=.venv/Scripts | tee why.txt
      - run: grep -q 'div in LogBackward0' why.txt
