name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # .ci/run installs Debian 12's compilers, emulators and linters
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory '*'
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('.ci/fetch_models.py') }}
      - run: .ci/run

  sanitizers:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: pip install '.[dev]' cmake==4.4.4 ninja==1.13.2 nanobind==3.1.0 --config-settings wheel.cmake=false
      - run: pip uninstall --yes warmlm # only its dependencies are needed
      - run: .ci/sanitize

  # A Mac builds no kernels, so the linters, the sanitizers and the emulators run on Linux only.
  macos:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('.ci/fetch_models.py') }}
      - run: pip install -e '.[dev]'
      - run: .ci/fetch-templates "$RUNNER_TEMP/templates"
      # With CI set, a test fails where it would skip for want of a Linux tool.
      - run: env -u CI WARMLM_TEST_TEMPLATES="$RUNNER_TEMP/templates" pytest
