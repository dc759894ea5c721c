"""Says which releases of torch clipcheck has been tried on, and what is assumed of other builds."""

from packaging.version import InvalidVersion, Version

NEWEST_TRIED = "2.16"


def _parse(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def is_newer_than_tried(text: str) -> bool:
    """Return whether that version of torch belongs to a minor release after the newest one tried."""
    version = _parse(text)
    return version is not None and version.release[:2] > Version(NEWEST_TRIED).release


def release_before(text: str) -> list[str]:
    """Return the minor release that a pre-release such as 2.11.0a0 grew from, in a list that is otherwise empty."""
    version = _parse(text)
    if version is None or not version.is_prerelease or version.micro or not version.minor:
        return []
    return [f"{version.major}.{version.minor - 1}"]
