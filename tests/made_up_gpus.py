"""A plugin that makes a CPU run lease four GPUs which are not there."""

from clipcheck.runners import devices

devices.choose_target = lambda *args: devices.Target("cpu", "gloo", gpus=4)
