"""Reading users' text files."""

from pathlib import Path

import pytest

from clipcheck.core.errors import InputError
from clipcheck.core.text_files import MIB, read_text


def test_a_file_that_does_not_tell_its_size_is_refused_at_the_limit():
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        read_text(Path("/dev/zero"), MIB)
