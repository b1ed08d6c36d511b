name: Newest mlx-lm

# warmlm relies on internals of mlx-lm, which warmlm/upstream.py lists. This shows whether a new release has changed
# them, or any model's logits, and so whether the bound in pyproject.toml can be raised.
on:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('.ci/fetch_models.py') }}
      - run: pip install -e '.[dev]'
      # Without its dependencies, since the kernels bind to one exact mlx.
      - run: pip install --upgrade --no-deps mlx-lm && pip show mlx-lm
      - run: python .ci/fetch_models.py
      - run: .ci/fetch-templates "$RUNNER_TEMP/templates"
      - run: >-
          WARMLM_TEST_TEMPLATES="$RUNNER_TEMP/templates"
          pytest tests/test_upstream.py tests/kernels tests/models tests/inference --ignore tests/kernels/test_emulated.py
