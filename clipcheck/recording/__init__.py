"""Records a user's unedited job, and judges the recordings. docs/check.md is the manual.

    command ── inject/ ── rank/ ──▶ a recording ── reading ── judged_job, through the judge ──▶ results

`inject/` and `rank/` run inside the job. They, and what they import, need only torch and NumPy. Everything else runs
outside it, and needs no torch.
"""
