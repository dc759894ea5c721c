"""Works out the shell command that starts this job again."""

import os
import sys

from clipcheck.core.secrets import masked_command

_LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]


def job_command() -> str:
    """Return the command, without its secrets. With several nodes, it is to be run on each."""
    program = _program()
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return masked_command([sys.executable, *program])
    options = ["--nproc-per-node", os.environ.get("LOCAL_WORLD_SIZE", "1")]
    nodes = os.environ.get("GROUP_WORLD_SIZE", "1")
    if nodes == "1":
        options += _LOOPBACK
    else:
        endpoint = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        options += ["--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint]
    if program[:1] == ["-c"]:
        program = ["--no-python", sys.executable, *program]
    return masked_command([sys.executable, "-m", "torch.distributed.run", *options, *program])


def _program() -> list[str]:
    """Return what Python was asked to run, with its arguments. Launchers and scripts often rewrite `sys.argv`."""
    if "--multiprocessing-fork" in sys.orig_argv:  # a spawned rank, which has its parent's arguments in sys.argv
        spec = sys.modules["__main__"].__spec__
        return sys.argv if spec is None else ["-m", spec.name, *sys.argv[1:]]
    words = sys.orig_argv[1:]
    while words and words[0].startswith("-") and not words[0].startswith(("-m", "-c")):
        words = words[2:] if words[0] in ("-W", "-X") else words[1:]
    return words
