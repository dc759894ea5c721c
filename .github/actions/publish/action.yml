name: Publish the report
description: For this repository's own workflows. Adds report.md to the job's summary, and uploads the whole report.

inputs:
  folder:
    description: The report folder.
    default: clipcheck-report
  artifact:
    description: The artifact's name.
    default: clipcheck-report

runs:
  using: composite
  steps:
    - shell: bash
      run: if [ -f "$FOLDER/report.md" ]; then cat "$FOLDER/report.md" >> "$GITHUB_STEP_SUMMARY"; fi
      env:
        FOLDER: ${{ inputs.folder }}
    - uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: ${{ inputs.folder }}
