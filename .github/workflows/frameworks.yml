name: Frameworks

on:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }} # optional: without it, pip takes torch's CUDA build

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v6
      - id: list
        run: echo "names=$(basename -s .toml matrix/environments/*.toml | jq -cRn '[inputs]')" >> "$GITHUB_OUTPUT"

  framework:
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.list.outputs.names) }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make matrix ONLY="$NAME"
        env:
          NAME: ${{ matrix.name }}
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: results-${{ matrix.name }}
          path: clipcheck-report/matrix/results.jsonl

  report:
    needs: framework
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          path: results
      - run: pip install --constraint requirements/dev.txt filelock jinja2 msgspec numpy packaging psutil pytest # reports need no torch
      - run: python -m clipcheck report results/*/results.jsonl --out clipcheck-report
      - uses: ./.github/actions/publish
