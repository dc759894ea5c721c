"""A training job of each framework, from its released package, with a fault to plant in it."""

from dataclasses import dataclass, replace

from tests.conftest import ROOT

JOBS_FOLDER = ROOT / "tests/jobs"


@dataclass(frozen=True)
class Fault:
    how: str
    """Further arguments for the job or, after "planted:", a bug of tests/jobs/planted/."""
    causes: tuple[str, ...]
    command: str = "check"
    fix: str = ""
    """Words of the suggested fix. Where they are given, the job without the fault is the job with that fix."""


@dataclass(frozen=True)
class Job:
    framework: str
    release: str
    environment: str
    script: str
    common: str = ""
    """The arguments that the job shares with its reference."""
    reference_ranks: int = 1
    """0 runs it without torchrun."""
    reference: str = ""
    device: str = "cpu"
    feature: str = ""
    own: str = ""
    ranks: int = 2
    fault: Fault | None = None
    in_ci: bool = False

    @property
    def name(self):
        return f"{self.framework} {self.release} {self.feature}"

    def on(self, feature, own="", fault=None, **changes):
        return replace(self, feature=feature, own=own, fault=fault, **changes)


def in_parity(how, *causes):
    return Fault(how, causes, "parity")


def in_check(how, *causes):
    return Fault(how, causes)


TRANSFORMERS = Job("transformers", "5.27.1", "transformers-5.27.1", "hf_trainer.py", reference_ranks=0)
TRL = Job(
    "TRL",
    "1.21.0",
    "trl-1.21.0",
    "-m trl.scripts.sft",
    "--model_name_or_path model --dataset_name texts --use_peft --per_device_train_batch_size 2 "
    "--output_dir out --save_steps 1 --report_to none",
    reference_ranks=0,
    device="",  # it asks for bf16, and so gets simulated GPUs by itself
)
LIGHTNING = Job("Lightning", "2.6.6", "fabric-2.6.6", "lightning_trainer.py", reference_ranks=0)
ACCELERATE = Job("accelerate", "1.15.0", "accelerate-1.15.0", "accelerate_loop.py", reference_ranks=0, device="sim")
DEEPSPEED = Job("DeepSpeed", "0.20.4", "deepspeed-engine-0.20.4", "deepspeed_engine.py", in_ci=True)
PLAIN_REFERENCE = {"reference_ranks": 0, "reference": "--no-deepspeed"}
ZERO = replace(DEEPSPEED, **PLAIN_REFERENCE)
OLD_ZERO = replace(ZERO, release="0.19.8", environment="deepspeed-0.19.8", in_ci=False)
TITAN_DATA = "--hf_assets_path model --dataloader.dataset_path texts --training.local_batch_size 2"
LLAMA = f"--module llama3 --config llama3_debugmodel {TITAN_DATA} --training.seq_len"
DEEPSEEK = f"--module deepseek_v3 --config deepseek_v3_debugmodel {TITAN_DATA} --training.seq_len 32"
TITAN = Job("torchtitan", "0.3.0", "torchtitan-trainer-0.3.0", "-m torchtitan.train", f"{LLAMA} 32", device="sim")
TITAN = replace(TITAN, in_ci=True)
OLD_TITAN = replace(
    TITAN,
    release="0.2.2",
    environment="torchtitan-trainer-0.2.2",
    common="--model.name llama3 --model.flavor debugmodel --model.hf_assets_path model --training.seq_len 32 "
    "--training.local_batch_size 2 --training.dataset c4_test --training.dataset_path texts",
    in_ci=False,
)
MEGATRON = Job("Megatron Core", "0.16.1", "megatron-core-0.16.1", "megatron_layers.py", device="sim")
D9D = Job("d9d", "0.24.0", "d9d-trainer-0.24.0", "d9d_trainer.py", device="sim")
TORCHREC = Job("torchrec", "1.9.2", "torchrec-1.9.2", "torchrec_model.py")
OLMO = Job("OLMo-core", "3.0.0", "olmo-core-3.0.0", "olmo_trainer.py", device="sim")
UNSHARDED = "--train.accelerator.fsdp_config.fsdp_mode ddp --train.init_device cuda"
VEOMNI = Job(
    "VeOmni",
    "0.1.12",
    "veomni-trainer-0.1.12",
    "veomni_trainer.py",
    f"{JOBS_FOLDER}/veomni.yaml",
    reference=UNSHARDED,
    device="sim",
)
AUTOMODEL = Job(
    "AutoModel",
    "0.7.0",
    "automodel-recipes-0.7.0",
    "-m nemo_automodel.recipes.llm.train_ft",
    f"-c {JOBS_FOLDER}/automodel.yaml",
    device="sim",
)
TORCHAO = Job("torchao", "0.18.0", "torchao-0.18.0", "low_precision.py", reference_ranks=0)
RAY = Job("Ray", "2.61.0", "ray-2.61.0", "ray_workers.py", reference_ranks=0, reference="1", ranks=0)
NODES = replace(
    ZERO, script="two_nodes.py", ranks=0, reference=f"alone {JOBS_FOLDER}/deepspeed_engine.py --no-deepspeed"
)

DIVIDED_TWICE = in_parity("--bug loss-divided-twice --accumulate 4", "gradient-factor")
AVERAGED_TWICE = in_parity("--bug embedding-averaged-twice", "gradient-factor dp")
NORM_NOT_FLAGGED = Fault("--bug norm-not-summed", ("never-summed tp",), "parity", "`sequence_parallel = True`")
NOT_CLEARED = in_check("planted:not-cleared", "stale")
WITHOUT_GRAPHS = "--training.disable_cuda_graphs"

JOBS = [
    TRANSFORMERS.on("Trainer, DDP", "--batch 2 --accumulate 2", in_check("--per-rank-mean", "token-weighting")),
    TRL.on("SFT with LoRA, DDP", "", in_parity("planted:lora-negated", "gradient-factor")),
    LIGHTNING.on("DDP", "--devices 2 --accumulate 2", in_check("--bug token-mean", "token-weighting"), ranks=0),
    LIGHTNING.on("DDP under torchrun", "--devices 2", in_parity("--bug not-scaled-back", "gradient-factor ddp")),
    ACCELERATE.on(
        "DDP, fp16, fused AdamW",
        "--accumulate 2",
        in_check("planted:never-summed", "never-summed ddp"),
        common="--precision fp16",
    ),
    ZERO.on("ZeRO 0", "--stage 0 --accumulate 2", DIVIDED_TWICE),
    ZERO.on("ZeRO 1", "--stage 1 --accumulate 2 --bf16", DIVIDED_TWICE),
    ZERO.on("ZeRO 2", "--stage 2 --accumulate 2", DIVIDED_TWICE),
    ZERO.on("ZeRO 3", "--stage 3 --accumulate 2 --bf16", AVERAGED_TWICE),
    ZERO.on("ZeRO 3, offload", "--stage 3 --offload", AVERAGED_TWICE, in_ci=False),
    ZERO.on("ZeRO 2, offload", "--stage 2 --offload --accumulate 2", in_ci=False),
    DEEPSPEED.on("MoE", "", in_check("planted:norms-averaged", "reduce-op ep"), common="--experts"),
    DEEPSPEED.on("MoE, ZeRO 2", "--stage 2", common="--experts", in_ci=False),
    DEEPSPEED.on("an optimizer that scales", "", common="--scaling-optimizer", in_ci=False),
    *(OLD_ZERO.on(f"ZeRO {stage}", f"--stage {stage} --accumulate 2" + " --bf16" * (stage == 2)) for stage in range(4)),
    TITAN.on("FSDP", "", in_check("planted:shards-not-summed", "never-summed dp_shard")),
    TITAN.on("TP", "--parallelism.tensor_parallel_degree 2", NOT_CLEARED),
    TITAN.on("CP", "--parallelism.context_parallel_degree 2", NOT_CLEARED, common=f"{LLAMA} 256"),
    TITAN.on(
        "PP",
        f"--parallelism.pipeline_parallel_degree 2 {WITHOUT_GRAPHS}",
        in_check("planted:stage-norm", "never-reduced pp"),
    ),
    TITAN.on(
        "EP",
        "--parallelism.expert_parallel_degree 2",
        NOT_CLEARED,
        common=f"{DEEPSEEK} {WITHOUT_GRAPHS}",
    ),
    OLD_TITAN.on("FSDP", "", in_parity("planted:divided-twice", "gradient-factor fsdp")),
    OLD_TITAN.on("TP", "--parallelism.tensor_parallel_degree 2"),
    OLD_TITAN.on("CP", "--parallelism.context_parallel_degree 2"),
    MEGATRON.on("TP, SP", "--tp 2 --sequence-parallel", NORM_NOT_FLAGGED),
    MEGATRON.on("TP, bf16", "--tp 2 --bf16", in_check("--bug replica-flagged-split", "over-counted tp")),
    MEGATRON.on("PP", "--pp 2 --accumulate 2"),
    MEGATRON.on("TP, distributed optimizer", "--tp 2 --sequence-parallel --distributed-optimizer", ranks=4),
    MEGATRON.on("CPU offload", "", common="--distributed-optimizer --bf16 --offload plain"),
    MEGATRON.on("precision-aware optimizer", "", common="--distributed-optimizer --bf16 --offload precise"),
    D9D.on("replicas", "--replicate 2", in_check("planted:d9d-not-summed", "never-summed dp_replicate")),
    D9D.on("FSDP, PP", "--shard 2 --pp 2", ranks=4),
    TORCHREC.on("table-wise", "", in_parity("planted:tables-not-divided", "update-factor")),
    TORCHREC.on(
        "column-wise", "--sharding column_wise --clips-all", in_check("planted:never-summed", "never-summed ddp")
    ),
    OLMO.on("FSDP", "", in_check("planted:shards-not-summed", "never-summed dp"), common="fsdp"),
    OLMO.on("its own optimizer", "", in_check("planted:olmo-shard-norm", "never-reduced dp"), common="own-optimizer"),
    VEOMNI.on("FSDP", "", in_check("planted:shards-not-summed", "never-summed dp_shard")),
    VEOMNI.on("DDP", UNSHARDED),
    replace(VEOMNI, script="veomni_ulysses.py", common="", reference="", device="cpu").on("its clip under Ulysses"),
    AUTOMODEL.on("FSDP", "", in_check("planted:shards-not-summed", "never-summed dp_shard")),
    AUTOMODEL.on("TP", "--distributed.tp_size 2"),
    TORCHAO.on("float8, FSDP", "", in_parity("planted:divided-twice", "gradient-factor dp"), common="float8"),
    TORCHAO.on("frozen 4-bit weights", "", common="nf4"),
    RAY.on("a running cluster", "2", in_check("never-summed", "never-summed ddp")),
    NODES.on(
        "two torchrun nodes", f"torchrun {JOBS_FOLDER}/deepspeed_engine.py --stage 2", AVERAGED_TWICE, in_ci=False
    ),
    NODES.on("its launcher, two nodes", f"deepspeed {JOBS_FOLDER}/deepspeed_engine.py --stage 2", in_ci=False),
]
