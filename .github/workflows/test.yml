name: Test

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
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {system: ubuntu-24.04, python: "3.10"}
          - {system: ubuntu-24.04, python: "3.13"}
          - {system: ubuntu-24.04-arm, python: "3.12"}
          - {system: windows-2025, python: "3.12"}
          - {system: macos-15, python: "3.12"}
          - {system: macos-15-intel, python: "3.12"}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y graphviz
      - run: python -m pip install --prefer-binary -e ".[test]" pyinstaller
      - run: python -m pytest -q -n auto
      - run: python tools/check_frozen.py

  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install -e ".[dev]"
      - run: ruff check . && ruff format --check . && mypy && lint-imports
      - run: python tools/generate_schema.py --check

  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install build twine
      - run: python -m build && twine check --strict dist/*
      - name: Run the wheel away from the sources
        run: python -m pip install dist/*.whl && cd "$RUNNER_TEMP" && caffelite demo
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: dist/
