"""What each field of a results file may hold. A decoder returns the value, or raises TypeError or ValueError."""

from collections.abc import Callable
from typing import Any

from clipcheck.core.results import End, Result, Run

Decoder = Callable[[Any], Any]


def _exactly(*types: type) -> Decoder:
    def decode(value: Any) -> Any:
        if type(value) not in types:
            raise TypeError
        return value

    return decode


_text, _whole, _flag, _list, _dict = map(_exactly, (str, int, bool, list, dict))
_text_or_null = _exactly(str, type(None))


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _each(decode: Decoder) -> Decoder:
    return lambda values: [decode(value) for value in _list(values)]


def _named(decode: Decoder) -> Decoder:
    return lambda values: {name: decode(value) for name, value in _dict(values).items()}


def _object(*required: str, **fields: Decoder) -> Decoder:
    def decode(values: Any) -> dict[str, Any]:
        if any(name not in _dict(values) for name in required):
            raise ValueError
        return {name: fields[name](value) if name in fields else value for name, value in _dict(values).items()}

    return decode


def _axis(pair: Any) -> list[Any]:
    name, size = _list(pair)
    if _whole(size) < 1:
        raise ValueError
    return [_text(name), size]


def _all(decode: Decoder, names: str) -> dict[str, Decoder]:
    return dict.fromkeys(names.split(), decode)


_check = _object(
    **_all(_text, "grade message"), **_all(_number, "error bound ulps due"), ranks=_each(_whole), values=_each(_number)
)

DECODERS: dict[type, dict[str, Decoder]] = {
    Run: {
        **_all(_text, "device backend command started profile"),
        **_all(_whole, "nodes seed"),
        "versions": _named(_text),
        "bitwise": _flag,
        "impls": _named(
            _object(
                **_all(_text, "kind target"),
                **_all(_text_or_null, "package version shim"),
                eps=float,
                keywords=_each(_text),
            )
        ),
        "rerun": _each(_text),
    },
    Result: {
        **_all(_text, "id impl suite layout norm dtype status cause cause_detail reason trouble"),
        **_all(_each(_text), "failed features"),
        **_all(_each(_number), "norms logged coefficients"),
        **_all(_named(_check), "checks first_step"),
        "known": _flag,
        "diagnosis": _text_or_null,
        "seconds": float,
        "mesh": _each(_axis),
        "expected": _object(**_all(_number, "norm coefficient max_norm")),
        "collectives": _exactly(int, type(None)),
        "params": _each(_object(**_all(_text, "name placement"), **_all(_number, "error factor"), ranks=_each(_whole))),
        "ranks": _each(_object("rank", rank=_whole, **_all(_text, "state detail stack output"))),
        "steps": _each(_object(**_all(_number, "norm loss due_norm due_loss"))),
    },
    End: {
        "seconds": float,
        "harness_errors": _whole,
        "now_passing": _each(_object(**_all(_text, "impl cases reason"), count=_whole)),
    },
}
