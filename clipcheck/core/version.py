"""The version of clipcheck itself."""

__version__ = "0.1.0.dev0"

OLDEST_TORCH = "2.9"


def is_too_old(torch_version: str) -> bool:
    """Return whether clipcheck cannot run on that torch. A job's environment need not have `packaging`."""
    given, oldest = ([int(part) for part in text.split(".")[:2]] for text in (torch_version, OLDEST_TORCH))
    return given < oldest
