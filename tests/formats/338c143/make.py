"""Made the files in this folder. It works only with a checkout of commit 338c143, and is run in this folder.

PYTHONPATH=CHECKOUT python make.py
"""

import inspect
import json
import lzma
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import clipcheck

CHECKOUT = Path(clipcheck.__file__).parent.parent
BASIC = "planted/ddp2/L2/fp32/basic"
MLP = "trained/ddp2/L2/fp32/mlp"
CASES = [
    ("torch", BASIC),
    ("torch", "parity/fsdp2/L2/fp32/basic"),
    ("torch", "planted/fsdp2/Linf/fp32/basic"),
    ("torch", "planted/pp2/L2/fp32/basic"),
    ("torch", MLP),
    ("fault:plain-summed-over-world", "parity/ddp2/L2/fp32/basic"),
    ("fault:norm-on-rank-0-only", BASIC),
    ("fault:order-differs-by-rank", "planted/ddp2/L2/fp32/rough"),
    ("fault:weights-scaled", BASIC),
    ("fault:missing-gradients-filled", "planted/ddp2/L2/fp32/unused"),
    ("fault:nonfinite-is-minus-one", "planted/fsdp2/L2/fp32/nan-on-rank-0"),
    ("fault:error-if-nonfinite-ignored", "planted/ddp2/L2/fp32/nan-error-if-nonfinite-on"),
    ("fault:accumulator-not-reset", "planted/ddp2/L2/fp32/repeated"),
    ("fault:coefficient-not-capped", "planted/ddp2/L2/fp32/max-norm-above"),
    ("fault:dtype-differs-by-stage", "planted/pp2/L2/bf16+fp32/dtype-by-stage"),
    ("fault:clip-after-update", MLP),
    ("fault:clip-before-sync", MLP),
    ("fault:frozen-parameters-trained", "trained/ddp2/L2/fp32/adapters"),
    ("fault:head-frozen", MLP),
    ("fault:overflow-not-shared", "trained/pp2-fsdp2/L2/fp16/grad-scaler+2-microbatches"),
    ("wrong_clips.py:raises", BASIC),
    ("wrong_clips.py:is_killed", BASIC),
    ("wrong_clips.py:exits", BASIC),
    ("wrong_clips.py:sleeps", BASIC),
    ("wrong_clips.py:deadlocks", BASIC),
    ("wrong_clips.py:leaves_a_collective", BASIC),
    ("wrong_clips.py:destroys_the_group", BASIC),
    ("wrong_clips.py:drops_a_gradient", BASIC),
    ("wrong_clips.py:widens_a_gradient", BASIC),
    ("wrong_clips.py:nudges_a_gradient", "planted/ddp2/L2/fp32/repeated"),
    ("wrong_clips.py:returns_its_first_norm", "planted/ddp2/L2/fp32/repeated"),
    ("wrong_clips.py:DropsAGradient", MLP),
]


def command(*words):
    return subprocess.run([sys.executable, "-m", "clipcheck", *words], stdout=subprocess.PIPE, text=True).stdout


def audit(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model = torch.nn.Linear(3, 2)

    def doubles(parameters, max_norm, norm_type):
        return 2 * torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    for label, clip, value in (("right", "torch", 1), ("doubled", doubles, 1), ("unsynced", "torch", 1 + rank)):
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, value)
        clipcheck.audit(model, clip).save(folder, label)
    dist.destroy_process_group()


def make_results(folder):
    options = [word for impl in dict(CASES) for word in ("--impl", impl)]
    options += [word for case in sorted({case for _, case in CASES}) for word in ("--case", case)]
    pairs = " or ".join(f"({case} and {impl}])" for impl, case in CASES)
    print(command("run", *options, "-k", pairs, "-n", "0", "--tb=no", "--case-timeout", "10", "--report-dir", folder))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.spawn(audit, (folder,), nprocs=2)
    text = Path(folder, "results.jsonl").read_text().replace(folder, "report")
    for prefix in (Path.cwd(), CHECKOUT, sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")):
        text = text.replace(f"{prefix}/", "")
    Path("results.jsonl").write_text(text)
    Path("known.toml").write_text(command("known", "results.jsonl"))


def members(kind):
    names = {*dir(kind), *(name for base in kind.__mro__ for name in inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


def make_names():
    from clipcheck.adapters import ADAPTERS
    from clipcheck.faults import catalogue
    from clipcheck.features import FEATURES
    from clipcheck.records import CHECKS
    from clipcheck.reports.findings import TITLES

    commands = re.search(r"\{(.*?)\}", command("--help"))[1].split(",")
    usages = {name: command(name, "--help").partition("\n\n")[0] for name in commands}
    classes = {name: value for name, value in vars(clipcheck).items() if isinstance(value, type)}
    names = {
        "commands": {name: re.findall(r"--[\w-]+", usage) for name, usage in usages.items()},
        "api": clipcheck.__all__,
        "members": {name: sorted(members(kind)) for name, kind in classes.items()},
        "audit": list(inspect.signature(clipcheck.audit).parameters),
        "features": list(FEATURES),
        "checks": list(CHECKS),
        "causes": list(TITLES),
        "adapters": list(ADAPTERS),
        "faults": list(catalogue()),
    }
    lines = [f"  {json.dumps(kind)}: {json.dumps(value)}" for kind, value in names.items()]
    Path("names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    Path("case-ids.txt.xz").write_bytes(lzma.compress(command("list", "cases", "--profile", "full").encode()))


def copy_examples():
    page = (CHECKOUT / "docs/test-your-framework.md").read_text()
    for code, name in re.findall(r"(?s)```python\n(# (my_\w+\.py)\n.*?)```", page):
        Path(name).write_text(code)


if __name__ == "__main__":
    copy_examples()
    make_names()
    with tempfile.TemporaryDirectory() as temporary:
        make_results(temporary)
