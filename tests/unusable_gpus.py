"""A plugin that makes a run count two GPUs, as NVML does under a driver that is too old for CUDA."""

from clipcheck.fixtures.plugin import controller

controller.survey = lambda root: ("2.13.0", 2)
