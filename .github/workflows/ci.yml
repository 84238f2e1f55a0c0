name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  linux:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: bash .ci/run }
          - { python: "3.10", command: scripts/test-compat oldest }
          - { python: "3.13", command: scripts/test-compat newest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}

  # Much of the suite uses Linux's signals and /proc. These tests do not.
  portable:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install torch==2.13.0 -e ".[test]"
      - run: >
          python -m pytest -q tests/transport tests/doors/test_sb3.py tests/doors/test_bad_input.py
          tests/engine/test_policy.py tests/engine/test_options.py
      - run: python -m safevec demo
