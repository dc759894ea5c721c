"""Measures what the recorder costs a job, in time and in memory. Each time is the least of several. Linux only.

python -m benchmarks.recording [--row N]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.audit import MIB, resident


class Model(NamedTuple):
    """A stack of square linear layers."""

    layers: int
    width: int
    dtype: str = "float32"
    steps: int = 27
    has_biases: bool = False


MODELS = [
    Model(96, 1024),
    Model(96, 1024, has_biases=True),
    Model(96, 1024, "bfloat16"),
    Model(96, 3232, "bfloat16", steps=7),
]
EVERY = 4
TINY = Model(96, 2, steps=300, has_biases=True)
"""An unwatched step costs the same at any width, and only beside a tiny model does that show above the noise."""


def train(spec: Model, result: Path) -> None:
    """Train with one thread, and write the times of each step and its parts, and the peak memory."""
    import torch

    torch.set_num_threads(1)
    dtype = getattr(torch, spec.dtype)
    model = torch.nn.Sequential(
        *(torch.nn.Linear(spec.width, spec.width, spec.has_biases, dtype=dtype) for _ in range(spec.layers))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.no_grad():
        for layer in model:
            layer.get_parameter("weight").mul_(3**0.5)  # so that gradients do not vanish with depth
    steps, ends = [], []
    for _ in range(spec.steps):
        start = time.process_time()
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(4, spec.width, dtype=dtype)).square().mean().backward()
        after_backward = time.process_time()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        steps.append(time.process_time() - start)
        ends.append(time.process_time() - after_backward)
    measured = {"steps": steps, "ends": ends, "peak": resident("VmHWM")}
    result.write_text(json.dumps(measured | _clip_and_snapshot(model)))


def _clip_and_snapshot(model: Any) -> dict[str, float]:
    import torch

    from clipcheck.capture import positions
    from clipcheck.capture.holders import Holder
    from clipcheck.recording.rank import snapshots

    holders = [
        Holder(own, {positions.plain_piece(name, own.shape, ""): None}) for name, own in model.named_parameters()
    ]
    clips, taken = [], []
    for _ in range(9):
        start = time.process_time()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
        clips.append(time.process_time() - start)
        snapshots.of_gradients(holders, lambda _: 1.0, with_checksums=False)
        taken.append(time.process_time() - start - clips[-1])
    return {"clip": min(clips), "snapshot": min(taken)}


def run(spec: Model, every: int | None, **variables: str) -> dict[str, Any]:
    """Return what `train` measures in a process of its own, which is recorded if `every` is given."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "benchmarks.recording", "--train", json.dumps(spec), str(result)]
        if every is not None:
            command = [
                sys.executable,
                "-m",
                "clipcheck",
                "record",
                f"--out={folder}",
                f"--every={every}",
                "--",
                *command,
            ]
        subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
        return json.loads(result.read_text())


def added_memory(spec: Model) -> int:
    """Return the rise of the peak. Left to adapt its threshold, glibc moves a job's own peak by tens of MiB."""
    peaks = [run(spec._replace(steps=3), every, MALLOC_MMAP_THRESHOLD_="131072")["peak"] for every in (None, EVERY)]
    return peaks[1] - peaks[0]


def added_time(times: list[float]) -> float:
    """Return what recording adds to a part of a step, given that part's time in each."""
    usual = min(own for number, own in enumerate(times, 1) if number > EVERY and number % EVERY)
    return min(times[1:3] + times[EVERY - 1 : -1 : EVERY]) - usual


def main() -> None:
    """Print the table or, in a job, train."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", type=int, choices=range(len(MODELS)), help="measure only this row")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(Model(*json.loads(options.train[0])), Path(options.train[1]))
        return
    bare, watched = (min(min(run(TINY, every)["steps"][5:]) for _ in range(2)) for every in (None, 10**6))
    print(f"An unwatched step of a tiny model takes {watched * 1e6:.0f} µs, and {bare * 1e6:.0f} µs without clipcheck.")
    print("The contributions are taken in the backward pass, and the four snapshots after it.")
    print("| parameters | tensors | the clip | a snapshot | after backward | a step | the first | unwatched | memory |")
    for spec in MODELS if options.row is None else [MODELS[options.row]]:
        recorded, alone = run(spec, EVERY), run(spec._replace(steps=3), None)
        steps, clip = recorded["steps"], recorded["clip"]
        size = f"{spec.layers * spec.width**2 / 1e6:,.0f} M {spec.dtype}"
        ratios = (recorded["snapshot"], added_time(recorded["ends"]), added_time(steps), steps[0] - alone["steps"][0])
        cells = [
            size,
            str(spec.layers * (1 + spec.has_biases)),
            f"{clip * 1e3:.0f} ms",
            *(f"{each / clip:.1f}" for each in ratios),
        ]
        cells += [f"{(watched - bare) / min(steps):.3%}", f"{added_memory(spec) / MIB:.0f} MiB"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
