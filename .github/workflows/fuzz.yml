name: Fuzz

on:
  workflow_dispatch:
  schedule:
    - cron: "43 2 * * *"

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }} # optional: without it, pip takes torch's CUDA build

jobs:
  fuzz:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { environment: torch-2.13.0, impl: control, device: cpu }
          - { environment: torch-2.13.0, impl: control, device: sim }
          - { environment: torch-2.16.0, impl: torch, device: cpu }
          - { environment: torchtitan-0.3.0, impl: torchtitan, device: cpu }
          - { environment: d9d-0.24.0, impl: d9d, device: sim }
          - { environment: torchrec-1.9.2, impl: torchrec, device: cpu }
          - { environment: nemo-automodel-0.7.0, impl: automodel, device: cpu }
    env:
      ENVIRONMENT: ${{ matrix.environment }}
      IMPL: ${{ matrix.impl }}
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make install && .venv/bin/python -m matrix.run "$ENVIRONMENT" --build-only
      - name: Search for ten minutes, with a new seed each time
        run: .envs/"$ENVIRONMENT"/bin/python -m clipcheck fuzz --impl "$IMPL" --device "$DEVICE" --seconds 600 --seed "$GITHUB_RUN_NUMBER"
      - if: always()
        uses: ./.github/actions/publish
        with:
          artifact: fuzz-${{ matrix.impl }}-${{ matrix.device }}
