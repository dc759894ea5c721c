"""A right function, on a torch whose `fully_shard` kills its process."""

import os

from clipcheck.fixtures.trained import trainer
from tests.subjects.right import gathering

trainer.fully_shard = lambda *args, **kwargs: os.abort()

__all__ = ["gathering"]
