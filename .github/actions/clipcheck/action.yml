name: clipcheck
description: Checks a gradient-norm clip on real meshes, and publishes the report. Install your project and torch first.

inputs:
  impl:
    description: What to test, one on each line, as --impl takes it.
    required: true
  profile:
    description: quick, default or full.
    default: quick
  known:
    description: A file of known failures.
    default: ""
  args:
    description: More options for `clipcheck run`. Quotes group words, and nothing else is expanded.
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
      shell: bash
      run: python "$GITHUB_ACTION_PATH/run.py"
      env:
        IMPL: ${{ inputs.impl }}
        PROFILE: ${{ inputs.profile }}
        KNOWN: ${{ inputs.known }}
        ARGS: ${{ inputs.args }}
    - if: always()
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: clipcheck-report
