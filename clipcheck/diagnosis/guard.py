"""Keeps an error in the diagnosis from costing the verdict."""

import traceback
from collections.abc import Callable, Sequence

from clipcheck.core.causes import Cause, CauseKind, Diagnosis


def attempt(search: Callable[[], Sequence[Cause]]) -> Diagnosis:
    """Run a search for causes. Any Exception in it gives one `unexplained` cause and the traceback in `error`."""
    try:
        return Diagnosis(tuple(search()))
    except Exception as error:
        return Diagnosis((Cause(CauseKind.UNEXPLAINED, exception=type(error).__name__),), traceback.format_exc())
