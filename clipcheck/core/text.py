"""Small pieces of English that messages share."""

from collections.abc import Iterable, Sequence


def name_ranks(ranks: Iterable[int]) -> str:
    """Return words such as 'rank 3', 'ranks 0, 2' or 'ranks 0-7'."""
    runs: list[list[int]] = []
    ordered = sorted(set(ranks))
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def by_value(values: Sequence[float | None], ranks: Sequence[int] | None = None) -> str:
    """Return words such as '1.5 on ranks 0, 1; 2.5 on rank 2', for all ranks or for those given."""
    groups: dict[str, list[int]] = {}
    for rank in range(len(values)) if ranks is None else ranks:
        groups.setdefault(repr(values[rank]), []).append(rank)
    shown = [f"{value} on {name_ranks(members)}" for value, members in groups.items()]
    return "; ".join(shown[:8]) + ("; ..." if len(shown) > 8 else "")
