name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The kernels bind to one Python version and one kind of CPU. Ubuntu 22.04 has glibc 2.35, the oldest that MLX takes.
  linux:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    env:
      CXX: g++-12
      WARMLM_VARIANTS: all
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip wheel --no-deps --wheel-dir dist .
      # A failed compile gives a wheel without kernels, which must not be taken for a good one.
      - name: Serve a model from the wheel, on the kernels
        run: |
          pip install dist/*.whl openai anthropic
          cd "$RUNNER_TEMP"
          PYTHONPATH="$GITHUB_WORKSPACE/tests" python "$GITHUB_WORKSPACE/.ci/installed.py" kernels
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}-${{ matrix.python }}
          path: dist/*.whl

  # On a Mac warmlm is pure Python, so one wheel serves every Python version.
  macos-and-sdist:
    runs-on: macos-15
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pipx run build
      - run: pip install dist/*.whl && warmlm --version
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-macos-and-sdist
          path: dist/*
