"""The one place that reads users' text files."""

from pathlib import Path

from clipcheck.core.errors import InputError


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, which may have a byte order mark and any kind of line ending."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8. If PowerShell's `>` wrote it, it is "
            "UTF-16: convert it with `iconv -f UTF-16 -t UTF-8`, or write it with `| Set-Content -Encoding utf8 FILE`."
        ) from error
