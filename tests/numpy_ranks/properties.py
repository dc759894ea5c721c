"""The Hypothesis settings and strategies of the tests that need no ranks."""

import math

from hypothesis import settings
from hypothesis import strategies as st

from clipcheck.core.geometry import PARTIAL, REPLICATE, shard
from tests.numpy_ranks.numpy_prober import lay_out

quick = settings(derandomize=True, database=None, deadline=None, max_examples=30)
norm_types = st.sampled_from([1.0, 2.0, 3.0, math.inf])


@st.composite
def models(draw, places=(REPLICATE, PARTIAL, "split")):
    """Draw up to three parameters on a grid of up to 12 ranks. Shards may be uneven, or empty."""
    axes = draw(st.lists(st.sampled_from(["pp", "ddp", "fsdp", "tp"]), min_size=1, max_size=3, unique=True))
    sizes = [draw(st.integers(2, 3)), 2, 2]
    grid = tuple(zip(axes, draw(st.permutations(sizes[: len(axes)])), strict=True))
    stages = st.sets(st.integers(0, dict(grid).get("pp", 1) - 1), min_size=1)
    params = []
    for name in "abc"[: draw(st.integers(1, 3))]:
        chosen = {axis: draw(st.sampled_from(places)) for axis in axes if axis != "pp"}
        chosen = {axis: shard(draw(st.integers(0, 1))) if p == "split" else p for axis, p in chosen.items()}
        params.append(lay_out(grid, name, (draw(st.integers(1, 7)), 5), draw(stages), **chosen))
    return tuple(params)
