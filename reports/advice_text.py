"""The words for each kind of advice: what was measured, and what to do."""

from typing import assert_never

from clipcheck.core.advice import Advice, AdviceKind

TITLES = {
    AdviceKind.SPLIT_DEPENDENT_NORM: "The norm is held in 16 bits, and depends on the pipeline split",
    AdviceKind.GATHERS_GRADIENTS: "Whole gradients are gathered",
    AdviceKind.COLLECTIVES_GROW: "Collectives grow with the number of tensors",
    AdviceKind.GROUP_IN_EACH_CALL: "A new process group is made in each call",
    AdviceKind.NONFINITE_APPLIED: "A step with non-finite gradients is not skipped",
}


def sentence(advice: Advice) -> str:
    """Return the measured figures, and the change that removes the cause."""
    first, second, rank = advice.first, advice.second, advice.rank
    match advice.kind:
        case AdviceKind.SPLIT_DEPENDENT_NORM:
            change = abs(second.value - first.value) / first.value
            return (
                f"The norm is held in {advice.dtype} before the stages are combined, so it depends on the pipeline "
                f"split: moving one gradient to another stage changed it from {first.value:.6g} to {second.value:.6g} "
                f"({change:.3%}). Accumulate and reduce it in fp32, as with `vector_norm(grad, dtype=torch.float32)`."
            )
        case AdviceKind.GATHERS_GRADIENTS:
            return (
                f"The messages grow with the gradients: rank {rank} exchanged {first.value:,} elements when its "
                f"gradients had {first.size:,}, and {second.value:,} when they had {second.size:,}. Take the norm of "
                "each local shard and reduce those numbers, instead of gathering the gradients."
            )
        case AdviceKind.COLLECTIVES_GROW:
            return (
                f"Rank {rank} made {first.value} collectives for {first.size} tensors, and {second.value} for "
                f"{second.size} with the same placements. Combine the local norms of the tensors that share a mesh and "
                "placement, and reduce once for them all."
            )
        case AdviceKind.GROUP_IN_EACH_CALL:
            groups = "process group" if first.value == 1 else "process groups"
            return (
                f"Rank {rank} made {first.value} new {groups} in one call, and {second.value} more in the next. Each "
                "has to connect its ranks, and holds memory until it is destroyed. Make groups and meshes once, and "
                "keep them."
            )
        case AdviceKind.NONFINITE_APPLIED:
            return (
                f"After a step with a NaN or an infinity in its gradients, {second.value:,} of the {second.size:,} "
                "weights that the ranks hold are not finite. torch's own clip and optimizers do the same. If the step "
                'should be skipped, declare `on_nonfinite = "skip"`, and this fails. If not, declare "apply".'
            )
        case _:
            assert_never(advice.kind)
