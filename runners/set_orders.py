"""Makes ranks walk a set of names in opposite orders, as those of a real job may.

The order of such a set follows the hash seed, and any few seeds agree on some pairs of names. So while the code under
test runs, iterating over one gives its members sorted, and on every other rank reversed. Python has no hook for that,
so the types' own function for it is replaced.
"""

import contextlib
import ctypes
import enum
from collections.abc import Iterator
from typing import Any

_ITERATE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
_PY_TP_ITER = 62
_SLOTS_IN_A_TYPE = 40
_is_reversed: bool | None = None


def choose_order(rank: int) -> None:
    """Give this process an order of its own. Two ranks differ in it if their numbers differ in one bit."""
    global _is_reversed
    _is_reversed = bool(rank.bit_count() % 2)


def _has_a_seeded_hash(member: Any) -> bool:
    if type(member) is tuple:
        return any(map(_has_a_seeded_hash, member))
    if isinstance(member, enum.Enum):
        return not isinstance(member, int)
    return type(member) in (str, bytes) or type(member).__name__ == "dtype"


def _iterate(members: Any) -> Iterator[Any]:
    usual_iter = set.__iter__ if isinstance(members, set) else frozenset.__iter__
    listed = list(usual_iter(members))
    if len(listed) < 2:
        return usual_iter(members)
    if set(map(type, listed)) == {str}:  # torch walks such a set for every fake tensor
        return iter(sorted(listed, reverse=bool(_is_reversed)))
    if not all(map(_has_a_seeded_hash, listed)):
        return usual_iter(members)
    return iter(sorted(listed, key=_name_of, reverse=bool(_is_reversed)))


def _name_of(member: Any) -> str:
    """Nothing of the user's is called, since an exception could not be passed on from here."""
    if type(member) is tuple:
        return " ".join(map(_name_of, member))
    if isinstance(member, enum.Enum):
        return member.name
    return str(member) if _has_a_seeded_hash(member) else ""


def _slot_of(kind: type) -> ctypes.c_void_p:
    """Return the word of a type in which it keeps its function for `iter`."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    words = list((ctypes.c_void_p * _SLOTS_IN_A_TYPE).from_address(id(kind)))
    return ctypes.c_void_p.from_address(
        id(kind) + words.index(get_slot(kind, _PY_TP_ITER)) * ctypes.sizeof(ctypes.c_void_p)
    )


_replacement = _ITERATE(_iterate)
_slots = [_slot_of(set), _slot_of(frozenset)]


@contextlib.contextmanager
def own_order() -> Iterator[None]:
    """Return a context in which sets of names have this process's order, if it was given one."""
    earlier = [slot.value for slot in _slots]
    try:
        for slot in _slots if _is_reversed is not None else ():
            slot.value = ctypes.cast(_replacement, ctypes.c_void_p).value
        yield
    finally:
        for slot, value in zip(_slots, earlier, strict=True):
            slot.value = value
