"""The one place that reads users' text files."""

import codecs
from pathlib import Path

from clipcheck.core.errors import InputError

_MARKS = ((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any kind of line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        # Not final: a file that was cut off may end in the middle of a character.
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=False)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text[:100]:
        raise InputError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
