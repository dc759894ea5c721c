"""Measures what the checks of one run cost: in a GPT-2-sized job, and in the judge at 256 ranks. Linux only.

python -m benchmarks.one_run [step | memory | ranks]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import launching
from benchmarks.audit import MIB, resident
from benchmarks.made_up_passes import MadeUpJob

GPT2 = {"layers": 12, "width": 768, "vocabulary": 50257, "tokens": 1024}
TINY = {"layers": 12, "width": 12, "vocabulary": 12, "tokens": 2}
"""An unwatched step costs the same at any width, and only beside a tiny model does that show above the noise."""
SMALL = {"layers": 12, "width": 192, "vocabulary": 4096, "tokens": 128}


def train(spec: dict[str, int], result: Path) -> None:
    """Train a transformer with tied embeddings on one thread, and write each step's time and the peak memory."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    width, vocabulary = spec["width"], spec["vocabulary"]
    embedding, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
    embedding.weight = head.weight
    options: dict[str, Any] = {"activation": "gelu", "norm_first": True, "batch_first": True, "dropout": 0.0}
    blocks = [nn.TransformerEncoderLayer(width, 12, 4 * width, **options) for _ in range(spec["layers"])]
    model = nn.Sequential(embedding, *blocks, nn.LayerNorm(width), head)
    optimizer, steps = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(spec["steps"]):
        start = time.process_time()
        for _ in range(spec["microbatches"]):
            ids, labels = torch.randint(vocabulary, (2, 1, spec["tokens"]))
            (nn.functional.cross_entropy(model(ids)[0], labels[0]) / spec["microbatches"]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        steps.append(time.process_time() - start)
    result.write_text(json.dumps({"steps": steps, "peak": resident("VmHWM")}))


def run(model: dict[str, int], steps: int, microbatches: int, is_recorded: bool, **variables: str) -> dict[str, Any]:
    """Return what `train` measures in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        result, spec = Path(folder, "result.json"), model | {"steps": steps, "microbatches": microbatches}
        command = [sys.executable, "-m", "benchmarks.one_run", "--train", json.dumps(spec), str(result)]
        recorder = [sys.executable, "-m", "clipcheck", "record", f"--out={folder}", "--"] if is_recorded else []
        subprocess.run([*recorder, *command], env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
        return json.loads(result.read_text())


def measure_step() -> None:
    """Steps 2 to 4 are recorded, and steps 5 to 7 of the same process are not."""
    steps = run(GPT2, 7, 1, is_recorded=True)["steps"]
    recorded, plain = statistics.median(steps[1:4]), statistics.median(steps[4:])
    print(
        f"A recorded step takes {recorded / plain:.2f} plain steps of {plain:.1f} s, the first {steps[0] / plain:.2f}."
    )
    bare, watched = (min(min(run(TINY, 250, 1, is_on)["steps"][129:]) for _ in range(2)) for is_on in (False, True))
    print(f"An unwatched step takes {(watched - bare) * 1e6:.0f} µs more, which is {(watched - bare) / plain:.4%}.")


def measure_memory() -> None:
    """Left to adapt its threshold, glibc moves a job's own peak by tens of MiB."""
    for microbatches in (2, 16, 64):
        peaks = [run(SMALL, 2, microbatches, is_on, MALLOC_MMAP_THRESHOLD_="131072")["peak"] for is_on in (False, True)]
        print(f"With {microbatches} microbatches, the peak rises by {(peaks[1] - peaks[0]) / MIB:.0f} MiB.", flush=True)


def measure_ranks() -> None:
    """Judge 256 ranks with 16 microbatches and 148 parameters in bf16, as they are and with each of two faults."""
    for fault, cells in (("", None), ("microbatch 7 of 16", np.s_[6]), ("from rank 200", np.s_[:, 200])):
        weights = np.ones((16, 256))
        if cells is not None:
            weights[cells] = 0
        with tempfile.TemporaryDirectory() as folder:
            job = MadeUpJob(weights, params=148, dtype="bf16", steps=3, shared=0.1).write(Path(folder, "job"))
            used = launching.measured(launching.ROOT, "-m", "clipcheck", "compare", job, f"--report-dir={folder}")
        assert used.code == bool(fault) and (fault or "counts once") in used.output, used.output
        print(f"{fault or 'right'}: {used.seconds:.0f} s for 3 steps, {used.mebibytes:,.0f} MiB.", flush=True)


def main() -> None:
    """Print the figures or, in a job, train."""
    parts = {"step": measure_step, "memory": measure_memory, "ranks": measure_ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(json.loads(options.train[0]), Path(options.train[1]))
        return
    for name in [options.part] if options.part else parts:
        parts[name]()


if __name__ == "__main__":
    main()
