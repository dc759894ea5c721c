"""Along which axes the replicas of a tensor differ. `Precision.rtol` says how far apart they may be."""

import numpy as np


def unequal_axes(
    axes: tuple[str, ...],
    grid: np.ndarray,
    ranks: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    allowed: np.ndarray,
) -> list[str]:
    """Return the axes along which some pieces that should be equal are further apart than allowed.

    Args:
        axes: the names of the dims of `grid`.
        grid: every rank of the job, arranged along the axes.
        ranks: the rank of each piece.
        keys: a number for each piece, which is equal for replicas.
        values: a row for each piece, with its elements or with a sketch that keeps their distances.
        allowed: a distance for each piece.
    """
    piece_of_rank = np.full(grid.size, -1)
    piece_of_rank[ranks] = np.arange(len(ranks))
    pieces, unequal = piece_of_rank[grid], []
    for dim, axis in enumerate(axes):
        last_along_axis = np.broadcast_to(pieces.max(dim, keepdims=True), pieces.shape)
        one, other = pieces[pieces >= 0], last_along_axis[pieces >= 0]
        is_apart = np.linalg.norm(values[one] - values[other], axis=1) > allowed[one]
        if (is_apart & (keys[one] == keys[other])).any():
            unequal.append(axis)
    return unequal
