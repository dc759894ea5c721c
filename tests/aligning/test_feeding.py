"""Which of a job's samples the reference gets, from made-up logs."""

import enum

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipcheck.aligning.feeding import Feeder
from clipcheck.aligning.records import CALL, MODEL, Array, SeenBatch, Trained, append_to_log, read_log, store_array
from clipcheck.aligning.regrouping import Samples
from clipcheck.aligning.streams import LOADER, CannotFeed, find_streams

STEPS = (1, 2, 3)


def rows(first, count, length=6):
    """Return samples whose every id tells the sample and the position."""
    return 100 * np.arange(first, first + count)[:, None] + np.arange(1, length + 1)


class Log(list):
    def __init__(self, folder):
        self.folder, self.backwards = folder, 0

    def add(self, source, step, leaves, **fields):
        index = sum(isinstance(event, SeenBatch) and event.source == source for event in self)
        stored = {path: store_array(self.folder, np.asarray(leaf)) for path, leaf in leaves.items()}
        self.append(SeenBatch(source, index, step, stored, backwards=self.backwards, **fields))
        return index

    def train(self, step, tokens, labels=None):
        self.append(Trained(self.add(MODEL, step, {} if tokens is None else {"[0][0]": tokens}, place=CALL)))
        if labels is not None:
            self.add(MODEL, step, {"[0][1]": labels.reshape(-1)}, place="cross_entropy")
        self.backwards += 1


def trained_on(folder, batches, ahead=None):
    """Return the log of a rank that trains on `batches(step)`, which a loader yields that many ahead, if given."""
    log, waiting = Log(folder), [batch for step in (*STEPS, 4) for batch in batches(step)]
    for _ in range(ahead or 0):
        log.add("loader 0", 1, {"[ids]": waiting.pop(0)})
    for step in STEPS:
        for batch in batches(step):
            if ahead is not None:
                log.add("loader 0", step, {"[ids]": waiting.pop(0)})
            log.train(step, batch, -batch)
    return log


def feeder_of(job, reference, source, cp_indices=None):
    streams = [find_streams(logs, source, STEPS) for logs in (job, reference)]
    return Feeder(*streams, source, cp_indices or [0] * len(job))


def read(feed, *address):
    return {path: leaf.read().tolist() for path, leaf in feed[address].items() if isinstance(leaf, Array)}


def test_ranks_that_share_a_batch_count_once(tmp_path):
    job = [trained_on(tmp_path, lambda step, dp=dp: [rows(10 * step + 2 * dp, 2)]) for dp in (0, 0, 1, 1)]
    feeder = feeder_of(job, [trained_on(tmp_path, lambda step: [rows(50 + step, 2)])], MODEL)
    feed = feeder.feed(tmp_path)
    assert read(feed, 0, MODEL, 2) == {"[0][0]": rows(20, 4).tolist()}
    assert read(feed, 0, MODEL, 3) == {"[0][1]": (-rows(20, 4)).ravel().tolist()}
    assert feeder.growth == dict.fromkeys(STEPS, 2)


@pytest.mark.parametrize(("job_ahead", "reference_ahead"), [(0, 0), (1, 0), (0, 2), (1, 1)])
def test_a_loader_that_is_read_ahead_keeps_its_steps(tmp_path, job_ahead, reference_ahead):
    job = [trained_on(tmp_path, lambda step, rank=rank: [rows(10 * step + 3 * rank, 3)], job_ahead) for rank in (0, 1)]
    reference = trained_on(tmp_path, lambda step: [rows(50 + 10 * step + 2 * i, 2) for i in range(3)], reference_ahead)
    feed = feeder_of(job, [reference], LOADER).feed(tmp_path)
    fed = [read(feed, 0, "loader 0", index)["[ids]"] for index in range(9)]
    assert fed == [rows(10 * step + 2 * i, 2).tolist() for step in STEPS for i in range(3)]


def test_an_evaluation_loader_is_left_alone(tmp_path):
    log = Log(tmp_path)
    for step in STEPS:
        for index in range(3):
            log.add("loader 0", step, {"[ids]": rows(90 + index, 2)}, owner=step)
        log.add("loader 1", step, {"[ids]": rows(2 * step, 2)})
        log.train(step, rows(2 * step, 2))
    assert {source for _, source, _ in feeder_of([log], [log], LOADER).feed(tmp_path)} == {"loader 1"}


def test_a_pipelines_inputs_and_labels_are_joined_without_its_dry_run(tmp_path):
    first, last = Log(tmp_path), Log(tmp_path)
    first.add(MODEL, 1, {"[0][0]": rows(99, 2)}, place=CALL)
    for step in STEPS:
        for batch in (rows(10 * step, 2), rows(10 * step + 2, 2)):
            first.train(step, batch)
            last.train(step, None, -batch)
    feed = feeder_of([first, last], [trained_on(tmp_path, lambda step: [rows(50 + step, 4)])], MODEL).feed(tmp_path)
    assert read(feed, 0, MODEL, 0) == {"[0][0]": rows(10, 4).tolist()}
    assert read(feed, 0, MODEL, 1) == {"[0][1]": (-rows(10, 4)).ravel().tolist()}


def test_ranks_that_split_the_sequence_are_joined_along_their_axis(tmp_path):
    def rank(dp, cp):
        return trained_on(tmp_path, lambda step: [np.split(rows(10 * step + 2 * dp, 2), 2, axis=1)[cp]])

    job = [rank(dp, cp) for cp in (0, 1) for dp in (0, 1)]
    feeder = feeder_of(job, [trained_on(tmp_path, lambda step: [rows(50 + step, 4)])], MODEL, [0, 0, 1, 1])
    assert read(feeder.feed(tmp_path), 0, MODEL, 1) == {"[0][1]": (-rows(10, 4)).ravel().tolist()}
    assert feeder.has_guessed_order


def test_positions_give_the_order_of_a_split_sequence():
    positions = [np.array([0, 1, 4, 5]), np.array([2, 3, 6, 7])]
    parts = [{"ids": rows(1, 2, 8)[:, own], "positions": np.tile(own, (2, 1))} for own in positions]
    whole, is_sure = Samples(parts, [{"ids": rows(5, 2, 8), "positions": rows(0, 2, 8)}]).join_sequences(parts)
    assert is_sure and np.array_equal(whole["ids"], rows(1, 2, 8))


def test_a_count_of_tokens_that_would_not_fit_is_seen(tmp_path):
    def with_masked_labels(first, count):
        log = Log(tmp_path)
        for step in STEPS:
            log.train(step, rows(first + step, 2), np.where(np.arange(6) < count, -100, rows(first + step, 2)))
        return log

    def may_mislead(count):
        return feeder_of([with_masked_labels(1, count)], [with_masked_labels(50, 2)], MODEL).may_mislead

    assert (may_mislead(2), may_mislead(3)) == (False, True)


def padded_batch(lengths, first):
    texts, longest = [rows(first + index, 1, length)[0] for index, length in enumerate(lengths)], max(lengths)

    def pad(value, of=texts):
        return np.array([np.pad(text, (0, longest - len(text)), constant_values=value) for text in of])

    return {
        "input_ids": pad(7),
        "labels": pad(-100),
        "attention_mask": pad(0, [np.ones_like(text) for text in texts]),
        "causal": np.tri(4),
        "name": [f"text {first + index}" for index in range(len(lengths))],
        "num_tokens": sum(lengths),
    }


@given(st.lists(st.integers(1, 9), min_size=12, max_size=12), st.sampled_from([1, 2, 3, 6]), st.sampled_from([1, 4]))
def test_regrouping_keeps_every_sample_and_adds_only_padding(lengths, size, count):
    theirs = [padded_batch(lengths[start : start + size], start + 1) for start in range(0, 12, size)]
    regrouped = Samples(theirs, [padded_batch([2, 9], 50)]).regroup(theirs, [2] * count)
    kept = [
        ids[mask == 1]
        for each in regrouped
        for ids, mask in zip(each["input_ids"], each["attention_mask"], strict=True)
    ]
    assert [ids.tolist() for ids in kept] == [rows(i + 1, 1, length)[0].tolist() for i, length in enumerate(lengths)]
    assert [name for batch in regrouped for name in batch["name"]] == [f"text {i + 1}" for i in range(12)]
    for batch in regrouped:
        assert np.array_equal(batch["labels"], np.where(batch["attention_mask"], batch["input_ids"], -100))
        assert batch["num_tokens"] == batch["attention_mask"].sum()
        assert np.array_equal(batch.get("causal", np.tri(4)), np.tri(4))


def test_a_control_gets_more_padding_and_each_sample_twice():
    theirs = [padded_batch([3, 1], 1), padded_batch([5, 2], 3)]
    samples = Samples(theirs, [padded_batch([2, 9], 50)])
    (batch,) = samples.regroup(theirs, [2])
    further, doubled = samples.padded_further(batch), samples.doubled(batch)
    assert (further["labels"][:, 5:].tolist(), further["attention_mask"].sum()) == ([[-100] * 4] * 4, 11)
    assert (len(doubled["input_ids"]), doubled["num_tokens"]) == (8, 22)


def test_what_cannot_be_regrouped_is_refused():
    packed = [{"ids": rows(first, 2), "ends": np.array([0, first, 12])} for first in (1, 3, 5)]
    assert Samples(packed, packed).regroup(packed, [2, 2, 2]) == packed
    with pytest.raises(CannotFeed, match="`ends` has no entry for each sample"):
        Samples(packed, packed).regroup(packed, [2])
    plain = [{"ids": batch["ids"]} for batch in packed]
    with pytest.raises(CannotFeed, match="6 samples cannot be dealt evenly into 4"):
        Samples(plain, plain).regroup(plain, [1] * 4)


def test_a_log_holds_none_of_the_jobs_own_classes(tmp_path):
    class Axis(enum.StrEnum):
        DP = "dp"

    append_to_log(tmp_path / "log", SeenBatch(Axis.DP, 0, 1, None))
    (event,) = read_log(tmp_path / "log")
    assert (event.source, type(event.source)) == ("dp", str)
