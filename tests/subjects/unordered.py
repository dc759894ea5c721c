"""Clippers whose collectives follow an order that differs between real processes."""

import torch
import torch.distributed as dist

from clipcheck.adapters.control import Control


class _Counts(Control):
    """Also sums a count for each of some keys, of another size for each."""

    def keys(self):
        raise NotImplementedError

    def across_stages(self, power):
        keys = self.keys()
        for key in set(keys):
            dist.all_reduce(power.new_zeros(1 + keys.index(key)))
        return super().across_stages(power)


class Names(_Counts):
    def keys(self):
        return ["dense", "expert"]


class NamesOnWhichTheSeedsAgree(_Counts):
    def keys(self):
        return ["moe", "non_moe"]


class TwoDtypes(_Counts):
    def keys(self):
        return [torch.bfloat16, torch.float32]


class Dtypes(_Counts):
    def keys(self):
        return [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64]


class Groups(_Counts):
    def keys(self):
        return self.context.mesh.get_all_groups() if self.context.mesh else []
