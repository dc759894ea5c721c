"""Runs a trainer of the suite as a job of its own: catalogued.py IMPLEMENTATION CASE_ID [FACTOR ON THE LOSS]."""

import dataclasses
import os
import sys

import torch.distributed as dist

from clipcheck.core.geometry import whole_mesh
from clipcheck.fixtures import meshes, registry
from clipcheck.fixtures.trained import rank
from clipcheck.fixtures.trained.job import Calibration
from clipcheck.subjects.naming import resolve

os.environ.setdefault("RANK", "0")
os.environ.setdefault("WORLD_SIZE", "1")
dist.init_process_group("gloo")
(subject,), case = resolve([sys.argv[1]]), registry.find(sys.argv[2])
boost = float(sys.argv[3]) if len(sys.argv) > 3 else 1.0
# Other scenarios multiply the loss in some steps, which makes the clip act in those alone.
case = dataclasses.replace(case, scenario=dataclasses.replace(case.scenario, steps=12, clipping="active"))
meshes.build("cpu", map(whole_mesh, case.grids))
rank.run(subject, case, "cpu", Calibration(seed=0, attempt=0, max_norm=0.01, boost=boost))
