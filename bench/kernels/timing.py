"""Checks and times the contenders of one case."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cupy
import numpy as np

from . import contenders
from .contenders import Contender
from .workload import Card, Workload

_GRAPH_BYTES, _GRAPH_INPUTS = 8 << 20, 1000  # below both, a call is too short for two events
_GRAPH_CALLS = 20
_SLOW_SECONDS, _SLOW_ROUNDS = 0.02, 3  # a contender this slow gets this many rounds


@dataclass
class Referee:
    card: Card
    rounds: int
    graphs: bool
    absent: dict[str, str] = field(default_factory=dict)  # peers, and why
    compile_seconds: float = 0  # what torch.compile may still spend

    def measure(self, work: Workload) -> dict[str, Any]:
        """The case's record. A contender with a wrong result is named, and not timed."""
        mine = contenders.ours(work)
        if not work.is_right(mine.run):
            return {"error": "wrong result"}
        again = Contender("ours again", mine.run)  # The gap between the two is the noise.
        entered, skipped = [mine, *contenders.copies(work), again], {}
        peers: dict[str, Callable[[Workload], Contender | None]] = {
            "CuPy": contenders.with_cupy,
            "ORT (rebuilt)": contenders.ort_rebuilt,
            "PyTorch": partial(contenders.with_torch, compiled=False),
            "torch.compile": partial(contenders.with_torch, compiled=True),
        }
        for name, enter in peers.items():
            if name in self.absent:
                continue
            if name == "torch.compile" and self.compile_seconds <= 0:
                skipped[name] = "out of time to compile; raise --compile-seconds"
                continue
            start = time.perf_counter()
            try:
                if peer := enter(work):
                    if work.is_right(peer.run):
                        entered.append(peer)
                    else:
                        skipped[name] = "wrong result"
            except Exception as error:  # Another library's failure must not end the run.
                skipped[name] = f"{type(error).__name__}: {str(error)[:120]}"
            if name == "torch.compile":
                self.compile_seconds -= time.perf_counter() - start
        return {"times": self.time(work, entered), "skipped": skipped}

    def time(self, work: Workload, entered: Sequence[Contender]) -> dict[str, dict[str, Any]]:
        """Microseconds for each call, with the contenders taking turns in each round."""
        small = work.case.nbytes < _GRAPH_BYTES and len(work.case.inputs) < _GRAPH_INPUTS
        records, runs = {}, []
        for one in entered:
            host, wall = self._on_host(one.run)
            replayed = self.graphs and small and one.capturable
            rounds = min(self.rounds, _SLOW_ROUNDS) if wall > _SLOW_SECONDS else self.rounds
            runs.append((self._captured(one.run) if replayed else one.run, rounds))
            method = "graph" if replayed else "events"
            records[one.name] = {"method": method, "host_us": 1e6 * host, "wall_us": 1e6 * wall}
        samples: list[list[float]] = [[] for _ in runs]
        for turn in range(self.rounds):
            for (run, rounds), taken in zip(runs, samples, strict=True):
                if turn < rounds:
                    taken.append(self._between_events(run))
        for record, taken in zip(records.values(), samples, strict=True):
            calls = _GRAPH_CALLS if record["method"] == "graph" else 1
            low, median, high = (np.percentile(taken, [25, 50, 75]) / calls).tolist()
            record |= {"us": median, "quartiles_us": [low, high], "rounds": len(taken)}
        return records

    def _on_host(self, run: Callable[[], Any]) -> tuple[float, float]:
        """The least seconds until a call returns, and until its work is done. It warms up too."""
        pairs: list[tuple[float, float]] = []
        while len(pairs) <= self.rounds and sum(wall for _, wall in pairs[1:]) < _SLOW_SECONDS:
            self.card.stream.synchronize()
            start = time.perf_counter()
            run()
            returned = time.perf_counter()
            self.card.stream.synchronize()
            pairs.append((returned - start, time.perf_counter() - start))
        return min(host for host, _ in pairs), min(wall for _, wall in pairs)

    def _captured(self, run: Callable[[], Any]) -> Callable[[], Any]:
        stream = self.card.stream
        stream.begin_capture()
        for _ in range(_GRAPH_CALLS):
            run()
        replay = partial(stream.end_capture().launch, stream)
        replay()
        return replay

    def _between_events(self, run: Callable[[], Any]) -> float:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        self.card.flush()
        start.record()
        run()
        end.record()
        end.synchronize()
        return 1e3 * float(cupy.cuda.get_elapsed_time(start, end))
