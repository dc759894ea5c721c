"""Small pieces of English that messages share."""

from collections.abc import Iterable


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', 'ranks 0, 2' or 'ranks 0-7'."""
    runs: list[list[int]] = []
    ordered = sorted(set(ranks))
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
