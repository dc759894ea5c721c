"""The changes that a trial makes inside each process of a job."""
