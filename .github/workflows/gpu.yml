name: GPU

# Not on pull requests: a self-hosted runner should not run code from forks.
on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  suite:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    env:
      GPUS: ${{ vars.CLIPCHECK_GPUS || 8 }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make install
      - name: Fail if GPUs are missing, since ranks would only share those that are left
        run: |
          found=$(.venv/bin/python -c 'import torch; print(torch.cuda.device_count())')
          echo "torch sees $found GPUs, and $GPUS are needed"
          test "$found" -ge "$GPUS"
      - run: .venv/bin/pytest suites/ -n auto --device cuda --backend nccl --share-gpus --junitxml=clipcheck-report/junit.xml
      - name: Check the simulated GPUs against a real one
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest tests/sim/test_sim.py -k real
      - if: always()
        uses: ./.github/actions/publish
