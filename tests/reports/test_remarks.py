"""Reasons and notes are data: each has its words, and a recording stores them."""

import json

import pytest

from clipcheck.core.endings import Ending
from clipcheck.core.recording_format import ALIGNMENT_FILE, Alignment, to_json
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.recording.reading import read_recording
from clipcheck.reports.remark_text import note_words, reason_words
from tests.made_up_jobs import Job

FACTS = {"names": ("a{0}",), "steps": (1, 2), "ranks": (3,), "numbers": (1.5, 2, 3), "job": "one", "quoted": "x"}


def test_every_kind_has_its_words():
    for why in Why:
        sentence, remedy = reason_words(Reason(why, Reason(Why.CLIP_IDLE), **FACTS))
        assert sentence and remedy.endswith("."), why
    assert all(note_words(Note(kind, **FACTS)) for kind in Noted)


def test_a_reason_about_another_run_keeps_its_remedy():
    inner = Reason(Why.ALWAYS_ZERO, names=("{names}",))
    sentence, remedy = reason_words(Reason(Why.IN_PROBE, inner))
    assert sentence.startswith("In the probe: The gradients of `{names}` were zero")
    assert remedy == reason_words(inner)[1]


@pytest.fixture
def read_alignment(tmp_path):
    def read(text):
        (Job(steps=1).write(tmp_path) / ALIGNMENT_FILE).write_text(text)
        return read_recording(tmp_path).alignment

    return read


def test_an_alignment_is_stored_whole(read_alignment):
    failure = Reason(Why.ENDED_WITH_BATCHES, ending=Ending("failed", 3, contents={"rank-0": 2}))
    obstacle = Reason(Why.LARGER_BATCHES_NOT_FOLLOWED, failure, job="one", numbers=(2.0,))
    alignment = Alignment(("train",), notes=(Note(Noted.GIVEN_WEIGHTS, steps=(2, 3)),), obstacle=obstacle)
    assert read_alignment(to_json(alignment)) == alignment


def test_an_alignment_that_holds_sentences_opens(read_alignment):
    stored = {"reference": ["train"], "note": "Aligned.", "gap": ["Why.", "How."], "doubt_of_scale": ["A.", "B."]}
    alignment = read_alignment(json.dumps(stored))
    words = [reason_words(reason)[0] for reason in (alignment.obstacle, alignment.doubt_of_scale)]
    assert (words, note_words(*alignment.notes)) == (["Why. How.", "A. B."], "Aligned.")
