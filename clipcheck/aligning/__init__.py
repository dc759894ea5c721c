"""Makes the runs of `parity` comparable. Everything that changes what a job computes is here.

    the reference, as typed ─┐
                             ├─▶ a plan ─▶ the reference again, with the job's weights and batches ─▶ the judge
    the job under test ──────┘

The job under test is only watched, apart from its dropout. So aligning cannot mend it. It could still mislead the
reference, and `control` runs that once more before a difference is held against the job.

`rank/` runs inside the job, and needs only torch and NumPy. It does as its `Instructions` say, and logs what it saw.
The rest runs outside, and needs no torch. docs/check.md is the manual.
"""
