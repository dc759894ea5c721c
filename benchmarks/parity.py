"""Measures `clipcheck parity` on small jobs, against the time that the bare jobs take to reach their third step.

python -m benchmarks.parity [--repeats N]
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
PYTHON = shlex.quote(sys.executable)
TWO_RANKS = f"{PYTHON} -m torch.distributed.run --nproc-per-node=2 {LOOPBACK}"
PLAIN = "tests/jobs/plain.py --steps 3"
CUDA_ONLY = "tests/jobs/cuda_only.py --steps 3"

PAIRS = {
    "the same weights and data": (f"{PYTHON} {PLAIN} --optimizer sgd", f"{TWO_RANKS} {PLAIN} --optimizer sgd --fsdp 2"),
    "other weights and data": (f"{PYTHON} {PLAIN}", f"{TWO_RANKS} {PLAIN} --fsdp 2 --seed 1"),
    "the same, written for CUDA": (f"{PYTHON} {CUDA_ONLY}", f"{TWO_RANKS} {CUDA_ONLY}"),
}
"""Each is a reference and a job."""


def seconds(command: str, last_word: str) -> float:
    """Return how long a command takes to print the last line that has this word. It must succeed."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
    start, times = time.perf_counter(), []
    with subprocess.Popen(
        command, shell=True, cwd=ROOT, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or ():
            if last_word in line:
                times.append(time.perf_counter() - start)
    if process.returncode:
        raise SystemExit(f"{command} exited {process.returncode}")
    return times[-1]


def bare(command: str) -> str:
    """Return the command with no recorder. A job for CUDA cannot run at all without the simulator."""
    return command.replace(CUDA_ONLY, f"-m clipcheck.sim {CUDA_ONLY}")


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print("| jobs | bare | `parity` | ratio |")
    for name, (reference, job) in PAIRS.items():
        alone, compared = [], []
        for _ in range(repeats):
            alone.append(seconds(bare(reference), " loss ") + seconds(bare(job), " loss "))
            with tempfile.TemporaryDirectory() as folder:
                words = ["parity", f"--run=one={reference}", f"--run=two={job}", f"--report-dir={folder}"]
                compared.append(seconds(f"{PYTHON} -m clipcheck {shlex.join(words)}", "wrote "))
        ratio = statistics.median(own / other for own, other in zip(compared, alone, strict=True))
        print(f"| {name} | {statistics.median(alone):.1f} s | {statistics.median(compared):.1f} s | {ratio:.2f} |")


if __name__ == "__main__":
    main()
