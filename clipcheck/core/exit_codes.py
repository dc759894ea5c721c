"""The exit codes that every command shares with pytest."""

PASSED = 0
FAILED = 1
INTERRUPTED = 2
"""A recorded job that itself fails gives this too."""
USAGE_ERROR = 4
NOT_JUDGED = 5
