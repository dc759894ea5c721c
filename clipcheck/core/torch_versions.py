"""Which releases of torch clipcheck has been tried on, and what is assumed of other builds."""

from packaging.version import InvalidVersion, Version

NEWEST_TRIED = "2.16"


def _parse(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def is_newer_than_tried(text: str) -> bool:
    version = _parse(text)
    return version is not None and version.release[:2] > Version(NEWEST_TRIED).release


def release_before(text: str) -> list[str]:
    """For a pre-release such as 2.11.0a0 or 2.11.0.dev20260101, the minor release that it grew from. Else nothing."""
    version = _parse(text)
    if version is None or not version.is_prerelease or version.micro or not version.minor:
        return []
    return [f"{version.major}.{version.minor - 1}"]
