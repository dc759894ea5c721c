name: clipcheck
description: Checks a gradient-norm clip on real meshes, and publishes the report. Install your project and torch first.

inputs:
  impl:
    description: What to test, one on each line, as --impl takes it. Give this, `check` or `parity`.
    default: ""
  check:
    description: The command of your own job, which a shell runs. It is judged by `clipcheck check`, with no reference.
    default: ""
  parity:
    description: >-
      Your own jobs, as NAME=COMMAND on each line, with the reference first. They are compared by `clipcheck parity`,
      and a shell runs each command.
    default: ""
  profile:
    description: quick, default or full.
    default: quick
  known:
    description: A file of known failures.
    default: ""
  baseline:
    description: >-
      The results file of an earlier run, or its folder. The run is compared with it by `clipcheck diff`, and a
      failure that the baseline has too, unchanged, no longer fails the step.
    default: ""
  diff-args:
    description: More options for `clipcheck diff`, such as --allow-missing.
    default: ""
  args:
    description: More options for `clipcheck run`, `check` or `parity`. Quotes group words, and nothing else is expanded.
    default: ""
  artifact:
    description: The name of the artifact that holds the report. It must differ between the jobs of one run.
    default: clipcheck-report

runs:
  using: composite
  steps:
    - name: Install clipcheck
      shell: bash
      run: python -m pip install "$GITHUB_ACTION_PATH/../../.."
    - name: Run clipcheck
      id: run
      shell: bash
      run: python "$GITHUB_ACTION_PATH/run.py"
      env:
        CLIPCHECK_INPUT_IMPL: ${{ inputs.impl }}
        CLIPCHECK_INPUT_CHECK: ${{ inputs.check }}
        CLIPCHECK_INPUT_PARITY: ${{ inputs.parity }}
        CLIPCHECK_INPUT_PROFILE: ${{ inputs.profile }}
        CLIPCHECK_INPUT_KNOWN: ${{ inputs.known }}
        CLIPCHECK_INPUT_BASELINE: ${{ inputs.baseline }}
        CLIPCHECK_INPUT_DIFF_ARGS: ${{ inputs.diff-args }}
        CLIPCHECK_INPUT_ARGS: ${{ inputs.args }}
    - if: always() && steps.run.outputs.reported == 'true'
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: clipcheck-report
