"""Takes one case's workload on a GPU, and gives a record of each contender's time."""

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

# Below both of these sizes a call is too short to time between two events, so a CUDA graph of
# `_GRAPH_CALLS` calls is timed instead.
_GRAPH_BYTES, _GRAPH_INPUTS = 8 << 20, 1000
_GRAPH_CALLS = 20
# A contender whose call takes longer than this gets fewer rounds, to keep the whole run short.
_SLOW_SECONDS, _SLOW_ROUNDS = 0.02, 3


@dataclass
class GpuTimer:
    """Checks and times contenders, with the settings of one run of the benchmark."""

    card: Card
    rounds: int
    use_graphs: bool
    absent: dict[str, str] = field(default_factory=dict)
    """The peers that take no part, each with the reason."""
    compile_seconds: float = 0
    """The time that torch.compile may still spend."""

    def measure(self, work: Workload) -> dict[str, Any]:
        """Return the case's record. A contender with a wrong result is named, and not timed."""
        ours = contenders.ours(work)
        if not work.is_right(ours.run):
            return {"error": "wrong result"}
        again = Contender("ours again", ours.run)  # The gap between the two times shows the noise.
        copies = list(contenders.copies(work))
        peers, skipped = self._checked_peers(work)
        return {"times": self.time(work, [ours, *copies, again, *peers]), "skipped": skipped}

    def _checked_peers(self, work: Workload) -> tuple[list[Contender], dict[str, str]]:
        """Return the peers that get this case right, and the reason why each other was skipped."""
        factories: dict[str, Callable[[Workload], Contender | None]] = {
            "CuPy": contenders.with_cupy,
            "ORT (rebuilt)": contenders.ort_rebuilt,
            "PyTorch": partial(contenders.with_torch, compiled=False),
            "torch.compile": partial(contenders.with_torch, compiled=True),
        }
        peers, skipped = [], {}
        for name, make_peer in factories.items():
            if name in self.absent:
                continue
            if name == "torch.compile" and self.compile_seconds <= 0:
                skipped[name] = "out of time to compile; raise --compile-seconds"
                continue
            start = time.perf_counter()
            try:
                if peer := make_peer(work):
                    if work.is_right(peer.run):
                        peers.append(peer)
                    else:
                        skipped[name] = "wrong result"
            except Exception as error:  # Another library's failure must not end the run.
                skipped[name] = f"{type(error).__name__}: {str(error)[:120]}"
            if name == "torch.compile":
                self.compile_seconds -= time.perf_counter() - start
        return peers, skipped

    def time(self, work: Workload, entrants: Sequence[Contender]) -> dict[str, dict[str, Any]]:
        """Return each contender's microseconds per call. Each round times all of them in order."""
        is_small = work.case.nbytes < _GRAPH_BYTES and len(work.case.inputs) < _GRAPH_INPUTS
        records, runs = {}, []
        for contender in entrants:
            host, wall = self._host_and_wall_seconds(contender.run)
            rounds = min(self.rounds, _SLOW_ROUNDS) if wall > _SLOW_SECONDS else self.rounds
            if self.use_graphs and is_small and contender.capturable:
                method, run = "graph", self._as_graph(contender.run)
            else:
                method, run = "events", contender.run
            runs.append((run, rounds))
            records[contender.name] = {
                "method": method,
                "host_us": 1e6 * host,
                "wall_us": 1e6 * wall,
            }

        all_samples: list[list[float]] = [[] for _ in runs]
        for round_number in range(self.rounds):
            for (run, rounds), samples in zip(runs, all_samples, strict=True):
                if round_number < rounds:
                    samples.append(self._microseconds_between_events(run))

        for record, samples in zip(records.values(), all_samples, strict=True):
            calls = _GRAPH_CALLS if record["method"] == "graph" else 1
            low, median, high = (np.percentile(samples, [25, 50, 75]) / calls).tolist()
            record |= {"us": median, "quartiles_us": [low, high], "rounds": len(samples)}
        return records

    def _host_and_wall_seconds(self, run: Callable[[], Any]) -> tuple[float, float]:
        """Warm a call up, and return its shortest times to return and to finish its work."""
        host_times: list[float] = []
        wall_times: list[float] = []
        # The first call may compile, so it does not count against the time limit.
        while len(wall_times) <= self.rounds and sum(wall_times[1:]) < _SLOW_SECONDS:
            self.card.stream.synchronize()
            start = time.perf_counter()
            run()
            returned = time.perf_counter()
            self.card.stream.synchronize()
            wall_times.append(time.perf_counter() - start)
            host_times.append(returned - start)
        return min(host_times), min(wall_times)

    def _as_graph(self, run: Callable[[], Any]) -> Callable[[], Any]:
        """Return a function that replays `_GRAPH_CALLS` calls of `run` as one CUDA graph."""
        stream = self.card.stream
        stream.begin_capture()
        for _ in range(_GRAPH_CALLS):
            run()
        replay = partial(stream.end_capture().launch, stream)
        replay()
        return replay

    def _microseconds_between_events(self, run: Callable[[], Any]) -> float:
        """Flush the L2 cache, and return the GPU's time for one call."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        self.card.flush()
        start.record()
        run()
        end.record()
        end.synchronize()
        return 1e3 * float(cupy.cuda.get_elapsed_time(start, end))
