"""A table gives back the pieces that it was made of, and keeps what ranks repeat only once."""

import dataclasses
import random

from clipcheck.core.piece_tables import PieceCatalogue
from clipcheck.core.pieces import Piece

PIECE = Piece("weight", (8, 4), "fp32", (((0, 4),), ((0, 4),)), (0, 16), "all")
OTHER_VALUES = {
    "name": "bias",
    "shape": (16, 4),
    "dtype": "bf16",
    "runs": (((4, 8),), ((0, 4),)),
    "span": (2, 9),
    "mesh": "own",
    "axes": ("tp",),
    "places": (("Shard", 0, 1),),
    "is_dtensor": True,
    "team": 0,
    "aliases": ("head",),
    "order": (1, 2),
}


def test_every_field_of_every_piece_comes_back():
    assert list(OTHER_VALUES) == [field.name for field in dataclasses.fields(Piece)]
    generator, catalogue, ranks = random.Random(0), PieceCatalogue(), []
    for count in (0, 1, 200, 200):
        changes = [dict(generator.sample(list(OTHER_VALUES.items()), 2)) for _ in range(count)]
        ranks.append([dataclasses.replace(PIECE, **changed) for changed in changes])
    tables = [catalogue.table(pieces) for pieces in ranks]
    assert [list(table) for table in tables] == ranks


def test_ranks_share_the_kinds_and_parameters_the_regions():
    catalogue = PieceCatalogue()
    for rank in range(8):
        runs = (((rank, rank + 1),), ((0, 4),))
        catalogue.table([dataclasses.replace(PIECE, name=name, runs=runs, span=(0, 4)) for name in "abc"])
    assert (len(catalogue.kinds), len(catalogue.regions)) == (3, 8)
