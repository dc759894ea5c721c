"""Megatron's trainer, each time with one flag taken off one real layer."""

from clipcheck.adapters.megatron_step import WholeStep


class Unflagged(WholeStep):
    weight = flag = ""

    def make_stage(self, config, job):
        stage = super().make_stage(config, job)
        for parameter in stage.held[self.weight].parameters if self.weight in stage.held else ():
            vars(parameter).pop(self.flag, None)
        return stage


class Shard(Unflagged):
    weight, flag = "blocks.0.mlp.up.weight", "tensor_model_parallel"


class Norm(Unflagged):
    weight, flag = "blocks.0.norm.weight", "sequence_parallel"


class Tied(Unflagged):
    weight, flag = "embed.weight", "shared"


class Expert(Unflagged):
    weight, flag = "blocks.0.mlp.experts.up", "allreduce"
