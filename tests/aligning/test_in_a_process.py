"""The changes of a trial that cannot be undone, each in a process of its own."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.ranks

DROPOUT = """
import torch, torch.nn.functional as F
from torch import nn
from clipcheck.aligning.rank import dropout

notes = []
dropout.turn_off(notes.append)
x = torch.randn(2, 4, 6, 8, requires_grad=True)
F.dropout(x, 0.5, training=False), F.dropout(x, 0.0), F.scaled_dot_product_attention(x, x, x)
assert not notes, "no dropout was on"
lstm, layer = nn.LSTM(8, 8, 2, dropout=0.5), nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5)
forms = {
    "function": lambda: F.dropout(x),
    "in place": lambda: F.dropout(x * 1, inplace=True),
    "channels": lambda: nn.Dropout2d()(x),
    "alpha": lambda: nn.AlphaDropout()(x) + nn.FeatureAlphaDropout()(x),
    "operator": lambda: torch.dropout(x, 0.5, True) + torch.native_dropout(x, 0.5, True)[0],
    "attention": lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "rrelu": lambda: nn.RReLU()(x),
    "recurrent": lambda: lstm(x[0])[0],
    "transformer": lambda: layer(x[0]),
    "scripted": lambda: torch.jit.script(nn.Dropout())(x),
    "compiled": lambda: torch.compile(nn.Dropout(), backend="aot_eager")(x),
}
for name, form in forms.items():
    notes.clear()
    state = torch.get_rng_state()
    assert form().equal(form()) and torch.get_rng_state().equal(state) and notes, name
assert torch.autograd.grad(F.dropout(x).sum(), x)[0].eq(1).all()
"""

WRITES = """
import os, shutil, subprocess, sys, tempfile
from os import remove
from pathlib import Path
import numpy as np, torch
from clipcheck.aligning.rank import writes

writes.divert(Path(sys.argv[1]), Path("/no/launch"))
torch.save(torch.ones(1), "out/last.pt")
assert torch.load("out/last.pt").item() == 1
np.save("out/weights.npy", np.ones(1))
with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
    file.write("new")
os.replace(file.name, "out/best.pt")
assert Path("out/best.pt").read_text() == "new"
Path("out/step-1").rename("out/step-1.old")
shutil.rmtree("out/step-2")
assert not Path("out/step-2").exists()
Path("out/step-2/deep").mkdir(parents=True)
Path("out/step-2/deep/model.pt").write_text("new")
shutil.copy("out/step-2/deep/model.pt", "out/step-2/model.pt")
os.unlink("out/stale.pt")
assert sorted(os.listdir("out")) == ["best.pt", "last.pt", "log.txt", "step-1.old", "step-2", "weights.npy"]
with open("out/log.txt", "a") as log:
    log.write(" and more")
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "for a compiler").write_text("source")
    subprocess.run(["cat", Path(folder, "for a compiler")], check=True)
try:
    remove("out/last.pt")
except PermissionError:
    print("refused")
"""


SETTING_UP = """
import os, shutil, subprocess, sys
from pathlib import Path
from clipcheck.aligning.rank import writes

writes.guard(Path(sys.argv[1]), Path("/no/launch"))
Path("out/loss.csv").write_text("header")
assert Path("out/loss.csv").read_text() == "header"
shutil.rmtree("out/step-1")
Path("out/step-1").mkdir()
assert not os.listdir("out/step-1")
os.unlink("out/rendezvous")
Path("out/draft").write_text("new")
os.replace("out/draft", "out/last.pt")
assert Path("out/last.pt").read_text() == "new"
Path("out/data.part").write_text("downloaded")
os.replace("out/data.part", "out/data.bin")
subprocess.run(["cat", "out/data.bin"], check=True)
"""


def run(script, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_dropout_is_off_in_every_form():
    run(DROPOUT)


def test_a_trial_sees_its_own_writes_and_the_user_none(tmp_path):
    names = ["best.pt", "last.pt", "log.txt", "stale.pt", "step-1/model.pt", "step-2/model.pt"]
    out = tmp_path / "project/out"
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    assert run(WRITES, tmp_path / "private/0/writes", cwd=out.parent) == "sourcerefused\n"
    left = {str(path.relative_to(out)): path.read_text() for path in out.rglob("*") if path.is_file()}
    assert left == dict.fromkeys(names, "mine") | {"log.txt": "mine and more"}


def test_before_it_trains_a_trial_makes_new_files_and_loses_none_of_the_users(tmp_path):
    names = ["last.pt", "loss.csv", "step-1/model.pt"]
    out = tmp_path / "project/out"
    for name in [*names, "rendezvous"]:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    assert run(SETTING_UP, tmp_path / "private/0/writes", cwd=out.parent) == "downloaded"
    left = {str(path.relative_to(out)): path.read_text() for path in out.rglob("*") if path.is_file()}
    assert left == dict.fromkeys(names, "mine") | {"data.bin": "downloaded"}
