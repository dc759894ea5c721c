name: Nightly

on:
  workflow_dispatch:
  schedule:
    - cron: "13 1 * * *"

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }} # optional: without it, pip takes torch's CUDA build

jobs:
  slow:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: make test ARGS="-m slow"
      - if: ${{ !cancelled() }}
        run: make check ARGS="-q --device=sim"
      - if: ${{ !cancelled() }}
        run: make one-run
      - if: always()
        uses: ./.github/actions/publish

  frameworks:
    runs-on: ubuntu-latest
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: make jobs
      - if: ${{ !cancelled() }}
        run: .venv/bin/python -m matrix.recorded && sed -n '/^<!-- recorded/,/^<!-- .recorded/p' docs/frameworks.md >> "$GITHUB_STEP_SUMMARY"
