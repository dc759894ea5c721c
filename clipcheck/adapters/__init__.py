"""Lists the implementations that `--impl` knows by name. Each module is imported only when it is chosen."""

from typing import NamedTuple


class Adapter(NamedTuple):
    """Says where a named implementation is, and how to install its framework."""

    target: str
    module: str = "torch"
    """The framework counts as installed if this top-level module is present."""
    install: str = ""
    needs_cuda: bool = False
    """Whether the code that it calls is written for CUDA alone."""


def _adapter(target: str, module: str = "torch", install: str = "", needs_cuda: bool = False) -> Adapter:
    return Adapter(f"{__name__}.{target}", module, f"pip install {install}" if install else "", needs_cuda)


_TITAN = ("torchtitan", "torchtitan")
_D9D = ("d9d", "d9d")
_TORCHREC = ("torchrec", "torchrec")
_ACCELERATE = ("accelerate", "accelerate")
_DEEPSPEED = ("deepspeed", "deepspeed")
_MEGATRON = ("megatron", "megatron-core")

ADAPTERS = {
    "control": _adapter("control:Control"),
    "torch": _adapter("torch_utils:TorchUtils"),
    "fsdp1": _adapter("fsdp1:FullShard"),
    "fsdp1-flat": _adapter("fsdp1:FlatFullShard"),
    "fsdp1-grad-op": _adapter("fsdp1:ShardGradOp"),
    "fsdp2": Adapter("clipcheck.fixtures.trained.as_documented:DivideFactor"),
    "sequence-parallel": Adapter("clipcheck.fixtures.trained.as_documented:SequenceParallel"),
    "torchtitan": _adapter("torchtitan:Torchtitan", *_TITAN),
    "simplefsdp": _adapter("simplefsdp:SimpleFSDP", *_TITAN),
    "simplefsdp-no-factor": _adapter("simplefsdp:WithoutDivideFactor", *_TITAN),
    "d9d": _adapter("d9d:D9d", *_D9D, needs_cuda=True),
    "d9d-sync": _adapter("d9d_sync:Synchronizer", *_D9D, needs_cuda=True),
    "torchrec": _adapter("torchrec:GlobalClipping", *_TORCHREC),
    "torchrec-default": _adapter("torchrec:DefaultClipping", *_TORCHREC),
    "deepspeed": _adapter("deepspeed:Function", *_DEEPSPEED),
    **{f"deepspeed-zero{n}": _adapter(f"deepspeed_zero:Zero{n}", *_DEEPSPEED) for n in range(4)},
    "megatron": _adapter("megatron:Megatron", *_MEGATRON, needs_cuda=True),
    "megatron-step": _adapter("megatron_step:WholeStep", *_MEGATRON, needs_cuda=True),
    "megatron-overlap": _adapter("megatron_step:Overlapped", *_MEGATRON, needs_cuda=True),
    "megatron-no-init": _adapter("megatron_step:Uninitialized", *_MEGATRON, needs_cuda=True),
    "accelerate": _adapter("accelerate:Accelerate", *_ACCELERATE),
    "accelerate-fsdp1": _adapter("accelerate_fsdp:Fsdp1", *_ACCELERATE, needs_cuda=True),
    "accelerate-fsdp1-trainable": _adapter("accelerate_fsdp:Fsdp1Trainable", *_ACCELERATE, needs_cuda=True),
    "accelerate-fsdp2": _adapter("accelerate_fsdp:Fsdp2", *_ACCELERATE, needs_cuda=True),
    "transformers": _adapter("transformers:Transformers", "transformers", "transformers accelerate"),
    "fabric": _adapter("fabric:Fabric", "lightning_fabric", "lightning-fabric"),
    "automodel": _adapter("automodel:Automodel", "nemo_automodel", "nemo-automodel"),
    "veomni": _adapter("veomni:VeOmni", "veomni", "veomni"),
    "verl": _adapter("verl:Verl", "verl", "verl", needs_cuda=True),
    "olmo-core": _adapter("olmo_core:OlmoCore", "olmo_core", "ai2-olmo-core"),
    "areal": _adapter("areal:Areal", "areal", "areal"),
    "areal-offload": _adapter("areal:Offloading", "areal", "areal"),
    "areal-archon": _adapter("areal_archon:Archon", "areal", "areal"),
    "nanotron": _adapter("nanotron:Nanotron", "nanotron", "nanotron==0.2", needs_cuda=True),
}
DEFAULTS = ("control", "torch")
SHARE_RANKS = ("control", "torch")
"""These import no framework and keep no state, so one set of ranks serves them all."""


def rank_owner(name: str) -> str:
    """Return the name of the implementation on whose ranks the named one runs."""
    return SHARE_RANKS[0] if name in SHARE_RANKS else name
