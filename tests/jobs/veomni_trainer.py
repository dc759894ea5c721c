"""Starts VeOmni's text trainer, as the script in its repository does: veomni_trainer.py veomni.yaml [OPTION ...]."""

from veomni.arguments import VeOmniArguments, parse_args
from veomni.trainer.text_trainer import TextTrainer

TextTrainer(parse_args(VeOmniArguments)).train()
