"""Runs a trainer of the suite as a job of its own: catalogued.py IMPLEMENTATION CASE_ID."""

import dataclasses
import sys

import torch.distributed as dist

from clipcheck.fixtures import registry
from clipcheck.fixtures.trained import rank
from clipcheck.fixtures.trained.job import Calibration
from clipcheck.subjects.naming import resolve

dist.init_process_group("gloo")
(subject,), case = resolve([sys.argv[1]]), registry.find(sys.argv[2])
case = dataclasses.replace(case, scenario=dataclasses.replace(case.scenario, steps=12))
rank.run(subject, case, "cpu", Calibration(seed=0, attempt=0, max_norm=0.01))
