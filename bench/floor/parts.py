"""The benchmark's four parts. Each measures one loop beside stock ORT, against one target."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .cases import Case
from .contender import Contender

Figures = dict[str, Any]
"""Holds "met", which says whether the target is met, and a value for each of a part's columns."""

_MIN_SPEED, _MAX_LAG_SECONDS = 0.95, 10e-6
_COLD_FACTOR, _COLD_SECONDS = 2, 0.25
_WARM_FACTOR, _WARM_SECONDS = 1.5, 0.5
_MEMORY_FACTOR = 1.2

_MIN_ROUNDS, _TIMING_SECONDS = 7, 1.0  # A loop's rounds go on until both are reached.
_TURN_SECONDS = 0.005  # A contender runs at least so long in a round, to warm the CPU's caches.
_REQUESTS, _QUICK_REQUESTS = 200, 5
_PAUSE_SECONDS = 0.05  # between requests, so that builds end and trials start among them
_STARTS = 3  # new processes for each contender, of which the fastest counts


class WrongResult(Exception):
    """Our outputs are not stock ORT's, so their times mean nothing."""


@dataclass(frozen=True)
class Match:
    """One loop, and the two contenders that run it."""

    case: Case
    stock: Contender
    ours: Contender
    cache: Path
    """An empty kernel cache for new processes."""
    quick: bool

    def check(self, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        if not self.case.agrees(actual, expected):
            raise WrongResult


def _least_seconds(runs: Sequence[Callable[[], Any]], quick: bool) -> list[float]:
    """Return the least time of each function, over rounds in which they take turns."""
    least = [math.inf] * len(runs)
    rounds, end = (1, 0.0) if quick else (_MIN_ROUNDS, time.perf_counter() + _TIMING_SECONDS)
    while rounds > 0 or time.perf_counter() < end:
        rounds -= 1
        for index, run in enumerate(runs):
            spent = 0.0
            while spent < _TURN_SECONDS:
                start = time.perf_counter()
                run()
                seconds = time.perf_counter() - start
                least[index] = min(least[index], seconds)
                spent += seconds
    return least


def settled(match: Match) -> Figures:
    feeds = match.case.feeds()
    stock_session, our_session = match.stock.open(), match.ours.open_settled(feeds)
    run_stock, run_ours = (partial(x.run, None, feeds) for x in (stock_session, our_session))
    match.check(run_ours(), run_stock())
    stock, ours = _least_seconds([run_stock, run_ours], match.quick)
    met = stock / ours >= _MIN_SPEED or ours - stock <= _MAX_LAG_SECONDS
    figures = {"met": met, "stock": stock, "ours": ours, "speed": stock / ours}
    return figures | match.ours.describe(our_session)


def cold(match: Match) -> Figures:
    """The worst request is the one that takes the largest share of its limit."""
    sizes = match.case.random_sizes(_QUICK_REQUESTS if match.quick else _REQUESTS)
    requests = [match.case.feeds_for(request) for request in sizes]
    stock = match.stock.in_new_process(match.cache, "serve", requests, 0)
    ours = match.ours.in_new_process(match.cache, "serve", requests, _PAUSE_SECONDS)
    for actual, expected in zip(ours["outputs"], stock["outputs"], strict=True):
        match.check(actual, expected)
    limits = [_COLD_FACTOR * seconds + _COLD_SECONDS for seconds in stock["seconds"]]
    shares = [seconds / limit for seconds, limit in zip(ours["seconds"], limits, strict=True)]
    worst = shares.index(max(shares))
    late = sum(share > 1 for share in shares)
    return {
        "met": late == 0,
        "request": worst + 1,
        "sizes": ", ".join(f"{name}={size}" for name, size in sizes[worst].items()),
        "stock": stock["seconds"][worst],
        "ours": ours["seconds"][worst],
        "limit": limits[worst],
        "late": late,
        "compiles": ours["compiles"],
        "stock_total": sum(stock["seconds"]),
        "our_total": sum(ours["seconds"]),
    }


def warm(match: Match) -> Figures:
    def total(start: dict[str, Any]) -> float:
        return float(start["opening"] + start["seconds"][0])

    feeds = match.case.feeds()
    match.ours.in_new_process(match.cache, "settle", feeds)
    stock_starts, our_starts = [], []
    for _ in range(1 if match.quick else _STARTS):
        stock_starts.append(match.stock.in_new_process(match.cache, "serve", [feeds], 0))
        our_starts.append(match.ours.in_new_process(match.cache, "serve", [feeds], 0))
        match.check(our_starts[-1]["outputs"][0], stock_starts[-1]["outputs"][0])
    stock, ours = min(stock_starts, key=total), min(our_starts, key=total)
    limit = _WARM_FACTOR * total(stock) + _WARM_SECONDS
    return {
        "met": total(ours) <= limit,
        "path": ours["path"],
        "stock": total(stock),
        "ours": total(ours),
        "opening": ours["opening"],
        "limit": limit,
        "compiles": sum(start["compiles"] for start in our_starts),
    }


def memory(match: Match) -> Figures:
    """Our imports are measured in a third process, which imports what ours had, and no more."""
    feeds = match.case.feeds()
    stock = match.stock.in_new_process(match.cache, "settle", feeds)
    ours = match.ours.in_new_process(match.cache, "settle", feeds)
    match.check(ours["outputs"], stock["outputs"])
    imports = match.ours.in_new_process(match.cache, "import_only", ours["modules"])["bytes"]
    limit = _MEMORY_FACTOR * stock["bytes"] + imports
    return {
        "met": ours["bytes"] <= limit,
        "path": ours["path"],
        "stock": stock["bytes"],
        "ours": ours["bytes"],
        "imports": imports,
        "limit": limit,
    }


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    unit: float | None = None
    """In seconds or bytes. A column with no unit is printed as it is."""
    decimals: int = 0

    def cell(self, figures: Figures) -> str:
        if self.key not in figures:
            return ""
        value = figures[self.key]
        return str(value) if self.unit is None else f"{value / self.unit:.{self.decimals}f}"


@dataclass(frozen=True)
class Part:
    measure: Callable[[Match], Figures]
    target: str
    columns: Sequence[Column]


def _in_unit(label: str, unit: float, decimals: int, *keys: str) -> list[Column]:
    return [Column(key, f"{key}, {label}", unit, decimals) for key in keys]


_PATH, _COMPILES = Column("path", "path"), Column("compiles", "compiles")

PARTS = {
    "settled": Part(
        settled,
        f"Once settled, a run has at least {_MIN_SPEED} of stock's speed, "
        f"or is at most {1e6 * _MAX_LAG_SECONDS:.0f} us behind.",
        [_PATH, *_in_unit("ms", 1e-3, 3, "stock", "ours"), Column("speed", "speed", 1, 2)],
    ),
    "cold": Part(
        cold,
        f"With an empty cache, no request of random sizes takes more than {_COLD_FACTOR} times "
        f"stock's time plus {_COLD_SECONDS} s.",
        [
            Column("request", "worst request"),
            Column("sizes", "its sizes"),
            *_in_unit("ms", 1e-3, 1, "stock", "ours", "limit"),
            Column("late", "late requests"),
            _COMPILES,
            Column("stock_total", "stock in all, s", 1, 2),
            Column("our_total", "ours in all, s", 1, 2),
        ],
    ),
    "warm": Part(
        warm,
        f"With a warm cache, opening plus the first run takes at most {_WARM_FACTOR} times "
        f"stock's time plus {_WARM_SECONDS} s.",
        [
            _PATH,
            *_in_unit("s", 1, 3, "stock", "ours", "limit"),
            Column("opening", "our opening, s", 1, 3),
            _COMPILES,
        ],
    ),
    "memory": Part(
        memory,
        f"Once settled, resident memory is at most {_MEMORY_FACTOR} times stock's, "
        "plus our imports.",
        [_PATH, *_in_unit("MiB", 2**20, 0, "stock", "ours", "imports", "limit")],
    ),
}
