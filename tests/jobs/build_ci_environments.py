"""Builds the environments of the jobs that `.ci/run` runs, which they would otherwise wait for."""

from tests.jobs.framework_table import JOBS
from tests.recorded_jobs import python_of

if __name__ == "__main__":
    for job in JOBS:
        if job.in_ci:
            python_of(job.environment)
