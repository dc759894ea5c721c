"""Runs the example. It downloads the model, so `make example` runs this and `make test` does not."""

import os
import subprocess
import sys
from pathlib import Path

from clipcheck import cli
from clipcheck.reports import reading

EXAMPLE = Path(__file__).with_name("audit_distilgpt2.py")


def test_control_passes_and_both_faults_are_named(tmp_path):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", *loopback, EXAMPLE, tmp_path]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]
    right, torchs, wrong = (result for section in reading.read([tmp_path]).sections for result in section.results)
    assert (right.status, "synced" in right.checks) == ("pass", True)
    assert (list(torchs.failed), torchs.cause) == (["logged"], "local-logged")
    assert "once for each rank of `replicate`" in wrong.diagnosis
    assert cli.main(["report", str(tmp_path), "--out", str(tmp_path)]) == 0
