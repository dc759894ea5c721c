"""A pool is a set of live ranks that runs one job at a time, and says what became of each rank if it goes wrong."""

import dataclasses
import math
import pickle
import selectors
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from clipcheck.core.rank_states import HarnessError, RanksFailed, RankState, summarise
from clipcheck.runners.devices import Target
from clipcheck.runners.messages import Done, Excused, Heartbeat, Liveness, Raised
from clipcheck.runners.rank_processes import START_SECONDS, RankProcesses, Site
from clipcheck.runners.remote_call import RemoteFunction
from clipcheck.runners.watch import BUSY_HEARTBEATS, QUIET_HEARTBEATS, Watch

T = TypeVar("T")

_PEER_GRACE_SECONDS = 3.0  # how long peers get to finish or block, once a rank has raised
_SET_UP_AND_CONNECT = RemoteFunction("clipcheck.runners.rank", "set_up_and_connect")
_FENCE = RemoteFunction("clipcheck.runners.rank", "fence")


def watch_for(target: Target, timeout: float) -> Watch:
    """Return a watch with the deadlines that a case has on that target."""
    if target.backend != "nccl":
        return Watch(timeout)
    if target.device == "sim":
        return Watch(timeout, QUIET_HEARTBEATS, START_SECONDS)
    # NCCL may idle for seconds as it connects two ranks. With offload it also forms whole communicators that late.
    return Watch(timeout, math.inf if target.offloads else BUSY_HEARTBEATS, START_SECONDS)


class _RaisedIntact(RanksFailed):
    """Every rank raised, and is as it was before the job. None issued an operation, so they are still in step."""


class Pool:
    """Runs jobs on a set of ranks.

    After a failure the ranks are ended, and `usable` is false. They are kept only if every one raised and is intact.
    """

    def __init__(self, site: Site, size: int, target: Target, timeout: float) -> None:
        self.size = size
        self.output: dict[int, str] = {}
        """This holds what each rank printed during the last job."""
        self._target = target
        self._timeout = timeout
        self._processes = RankProcesses(site, size, target)
        self._ranks = self._processes.ranks
        self._selector = selectors.DefaultSelector()
        for number, connection in self._ranks.items():
            self._selector.register(connection, selectors.EVENT_READ, number)

    @property
    def usable(self) -> bool:
        """Return whether the pool can take a job. Idle ranks send nothing, so a readable one has died."""
        return not self._processes.closed and not self._selector.select(0)

    def set_up(self, function: Callable[..., Any], *args: Any) -> None:
        """Run the harness's own preparation on every rank, and connect the groups that it makes.

        No failure here is charged, and no wait is taken for a deadlock.
        """
        if self._target.backend == "nccl":
            function, args = _SET_UP_AND_CONNECT, (function, *args)
        try:
            self._exchange(function, [args] * self.size, is_setup=True)
        except RanksFailed as failure:
            raise _harness_error("the ranks could not be set up", failure.ranks) from failure

    def run(self, function: Callable[..., T], args: Sequence[tuple]) -> list[T]:
        """Return `function(*args[rank])` from each rank, or raise `RanksFailed` or `HarnessError`."""
        replies = self._exchange(function, args)
        self.output = {rank: reply.output for rank, reply in enumerate(replies) if reply.output}
        if any(reply.damage for reply in replies):
            self.close()
            states = (
                RankState(rank, "returned", f"but {reply.damage}" if reply.damage else "", output=reply.output)
                for rank, reply in enumerate(replies)
            )
            raise RanksFailed("error", states)
        if patched := next((reply.patched for reply in replies if reply.patched), ""):
            self.output[0] = f"{self.output.get(0, '')}\nranks replaced after a change to {patched}".strip()
            self.close()
        else:
            self._check_matched(replies)
        return [reply.value for reply in replies]

    def _check_matched(self, replies: list[Done]) -> None:
        """Raise if uneven counts on a group come from a stray collective, and not from sends and receives."""
        counts: dict[str, set[int]] = {}
        for reply in replies:
            for group, count in reply.operations.items():
                counts.setdefault(group, set()).add(count)
        uneven = sorted(group for group, seen in counts.items() if len(seen) > 1)
        if not uneven:
            return
        try:
            self._exchange(_FENCE, [(uneven, self._target.torch_device)] * self.size)
        except RanksFailed as failure:
            states = (
                RankState(rank, "returned", f"after {sum(r.operations.get(g, 0) for g in uneven)} operations")
                for rank, r in enumerate(replies)
            )
            raise RanksFailed("error", states, "a collective was left unmatched: ") from failure

    def _exchange(self, function: Callable[..., Any], args: Sequence[tuple], is_setup: bool = False) -> list[Done]:
        timeout = START_SECONDS if is_setup else self._timeout
        watch = Watch(timeout, patience=math.inf) if is_setup else watch_for(self._target, timeout)
        try:
            dead: set[int] = set()
            for number, connection in self._ranks.items():
                try:
                    connection.send_bytes(pickle.dumps((function, args[number], is_setup), 5))
                except OSError:
                    dead.add(number)
            return self._collect(watch, dead, timeout)
        except _RaisedIntact:
            raise
        except BaseException:
            self.close()
            raise

    def _receive(self, dead: set[int]) -> Iterator[tuple[int, Any]]:
        """Yield every message that has arrived, after a short wait for the first. Ranks that hang up join `dead`."""
        wait = 0.1
        while not dead and (ready := self._selector.select(wait)):
            wait = 0
            for key, _ in ready:
                try:
                    yield key.data, self._ranks[key.data].recv()
                except (EOFError, OSError):
                    dead.add(key.data)

    def _collect(self, watch: Watch, dead: set[int], timeout: float) -> list[Done]:
        done: dict[int, Done] = {}
        raised: dict[int, Raised] = {}
        pending = set(self._ranks)
        excused: dict[int, bool] = {}
        start = last_raise = time.monotonic()
        lead = ""
        while pending and not dead and not lead:
            heartbeats: dict[int, list[Heartbeat]] = {}
            for number, message in self._receive(dead):
                if isinstance(message, Heartbeat):
                    heartbeats.setdefault(number, []).append(message)
                    continue
                if isinstance(message, Excused):
                    excused[number] = message.is_excused
                    continue
                watch.progress()
                pending.discard(number)
                if isinstance(message, Done):
                    done[number] = message
                else:
                    raised[number], last_raise = message, time.monotonic()
            for number, sent in heartbeats.items():
                watch.record(number, sent)
            now = time.monotonic()
            if raised and (watch.all_waiting(pending) or now - last_raise > _PEER_GRACE_SECONDS):
                break
            if pending and watch.deadlocked(pending):
                lead = "deadlock: "
            elif pending and watch.timed_out(now - start):
                lead = f"no result within {timeout:g} s: "
        if len(done) == self.size and not dead:
            return [done[number] for number in range(self.size)]
        states = self._examine(watch, done, raised, dead)
        if len(excused) == self.size and all(excused.values()):
            raise _harness_error("the ranks failed before the code under test was called", states)
        if dead:
            raise RanksFailed("crash", states)
        if raised and not any(reply.charged for reply in raised.values()):
            number, reply = min(raised.items())
            raise HarnessError(f"the harness failed on rank {number}:\n{reply.state.stack}")
        if len(raised) == self.size and all(reply.intact for reply in raised.values()):
            raise _RaisedIntact("error", states)
        if raised:
            raise RanksFailed("error", states)
        raise RanksFailed("hang", states, lead)

    def _examine(
        self, watch: Watch, done: dict[int, Done], raised: dict[int, Raised], dead: set[int]
    ) -> list[RankState]:
        def liveness(number: int) -> Liveness:
            if number in dead:
                return "dead"
            return "heard" if number in done or number in raised or watch.latest(number) else "silent"

        report = self._processes.examine({number: liveness(number) for number in self._ranks})
        states = []
        for number in range(self.size):
            code, log = report[number]
            heartbeat = watch.latest(number)
            if number in dead:
                states.append(RankState(number, "died", _describe_exit(code), log))
            elif number in raised:
                states.append(dataclasses.replace(raised[number].state, output=log))
            elif number in done:
                states.append(RankState(number, "returned", output=done[number].output))
            elif heartbeat and heartbeat.collective:
                where = f"in {heartbeat.collective} at {heartbeat.caller}"
                states.append(RankState(number, "waiting", where, heartbeat.stack, log))
            elif heartbeat:
                states.append(RankState(number, "running", f"at {heartbeat.caller}", heartbeat.stack, log))
            else:
                states.append(RankState(number, "running", stack=log))
        return states

    def close(self) -> None:
        """End the ranks."""
        self._processes.close()
        self._selector.close()


def _harness_error(lead: str, states: Sequence[RankState]) -> HarnessError:
    details = "\n".join(f"{state.stack}\n{state.output}" for state in states)
    return HarnessError(f"{lead}: {summarise(states)}\n{details}")


def _describe_exit(code: int | None) -> str:
    if code is None:
        return ""
    return f"with exit code {code}" if code >= 0 else f"of {signal.Signals(-code).name}"
