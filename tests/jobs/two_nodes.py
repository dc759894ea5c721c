"""Starts a script on two nodes of one rank each, on loopback.

two_nodes.py torchrun|deepspeed|alone SCRIPT [ARGUMENT ...]. `alone` starts only one plain process, for a reference.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
launcher, *script = sys.argv[1:]
meeting = ["--master_addr=127.0.0.1", f"--master_port={port}"]
if launcher == "alone":
    os.execv(sys.executable, [sys.executable, *script])
if launcher == "torchrun":
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", *meeting]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *script]) for node in range(2)]
    sys.exit(max(node.wait() for node in nodes))
with tempfile.NamedTemporaryFile("w") as hosts:
    print("127.0.0.1 slots=1\n127.0.0.2 slots=1", file=hosts, flush=True)
    runner = [sys.executable, "-m", "deepspeed.launcher.runner", f"--hostfile={hosts.name}", "--no_ssh_check", *meeting]
    path = f"{Path(__file__).parent / 'bin'}{os.pathsep}{os.environ['PATH']}"
    sys.exit(subprocess.run([*runner, "--no_local_rank", *script], env=os.environ | {"PATH": path}).returncode)
