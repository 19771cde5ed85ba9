"""Takes the records of a run, and gives its tables and its plot.

A figure that was not measured is None, and shows as a dash.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

Record = dict[str, Any]

PEERS = ("CuPy", "PyTorch", "torch.compile", "ORT (rebuilt)")
CPU_PEERS = ("NumPy", "PyTorch", "ORT")
# The fraction of a copy's speed that each group's geometric mean aims for.
TARGETS = {"tile": 0.95, "skinny": 0.88, "ragged": 0.88, "odd": 0.85, "nd": 0.85}
TARGETS |= dict.fromkeys(("scan", "hptt", "packed", "stack"), 0.92)

# The sizes at which the summaries divide cases. The titles of their rows repeat these values.
_LARGE_TRANSPOSE_BYTES = 16 << 20
_SMALL_INPUT_BYTES = 16 << 10
_MANY_INPUTS = 10_000


def microseconds(case: Record, name: str = "ours", kind: str = "us") -> float | None:
    """Return one of a contender's times. The name "copy" stands for the faster plain copy."""
    times = case.get("times", {})
    names = ("memcpy", "copy kernel") if name == "copy" else (name,)
    return min((times[n][kind] for n in names if n in times), default=None) or None


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def fraction(case: Record, name: str = "ours") -> float | None:
    """Return a contender's speed as a fraction of a plain copy's."""
    return ratio(microseconds(case, "copy"), microseconds(case, name))


def lead(case: Record, peers: Iterable[str] = PEERS) -> float | None:
    """Return how many times faster we are than the best of these peers."""
    best = min(filter(None, (microseconds(case, peer) for peer in peers)), default=None)
    return ratio(best, microseconds(case))


def host_table(cases: list[Record]) -> Table:
    """Return the table of the host's time for each case's GPU call."""
    columns = "kernel", "launches", "new plan us", "call us"
    table = _table("Host time of a GPU call, short of the launch", "case", *columns)
    for case in cases:
        figures = case["launches"], case["plan_us"], case["call_us"]
        table.add_row(Text(case["name"]), case["kernel"], *map(_cell, figures))
    return table


def gpu_tables(cases: list[Record]) -> Iterator[Table]:
    """Yield the tables of a GPU run: by case, by group, and the headlines."""
    columns = "case", "kernel", "us", "GB/s", "host us", "noise", "ours", *PEERS
    table = _table("Our time, then each one's speed as a fraction of a copy's", *columns)
    for case in cases:
        us = microseconds(case)
        noise = ratio(microseconds(case, "ours again"), us)
        figures = us, _gigabytes_per_second(case), microseconds(case, kind="host_us"), noise
        fractions = (
            _cell(fraction(case, name)) + _graph_mark(case, name) for name in ("ours", *PEERS)
        )
        kernel = Text(case.get("error") or case["kernel"])
        table.add_row(Text(case["name"]), kernel, *map(_cell, figures), *fractions)
    table.caption = "GB/s counts reads and writes. * replayed from a graph, with a warm cache."
    yield table

    table = _table("By group", "group", "target", "mean", "worst", "mean lead", "worst lead")
    for group, members in _groups(cases).items():
        figures = *_mean_and_min(members, fraction), *_mean_and_min(members, lead)
        table.add_row(Text(group), *map(_cell, (TARGETS.get(group), *figures)))
    table.caption = "Geometric means. Lead: the best peer's time over ours."
    yield table

    table = _table("Headlines", "times faster", "target", "mean", "worst")
    transposed = [case for case in cases if case["moves_inner_axis"]]
    many = [case for case in cases if case["op"] == "stack" and case["inputs"] >= _MANY_INPUTS]
    for title, target, members, figure in [
        ("than CuPy, when the inner axis moves", 2, transposed, _lead_over_cupy),
        ("than a copy per input, from 10,000 inputs", 50, many, _lead_over_copies),
    ]:
        table.add_row(title, *map(_cell, (target, *_mean_and_min(members, figure))))
    yield table


def cpu_tables(run: Record) -> Iterator[Table]:
    """Yield the tables of a CPU run: by case, and by group."""
    cases, names = run["cases"], ("ours", "array call", *CPU_PEERS)
    title = f"Our time, then each one's speed as a fraction of a copy's: {run['card']}"
    table = _table(title, "case", "us", "GB/s", *names, "over NumPy")
    for case in cases:
        fractions = (fraction(case, name) for name in names)
        figures = (
            microseconds(case),
            _gigabytes_per_second(case),
            *fractions,
            _lead_over_numpy(case),
        )
        name = f"{case['name']} ({case['error']})" if "error" in case else case["name"]
        table.add_row(Text(name), *map(_cell, figures))
    table.caption = "GB/s counts reads and writes. Over NumPy: the slower of our two calls."
    yield table

    columns = "cases", "mean", "worst", *CPU_PEERS, "over NumPy", "worst"
    table = _table("By group", "group", *columns)
    timed = [case for case in cases if "times" in case]
    large = [
        case
        for case in timed
        if case["op"] == "transpose" and case["bytes"] >= _LARGE_TRANSPOSE_BYTES
    ]
    for group, members in {**_groups(timed), "transposes from 16 MiB": large}.items():
        peers = (_mean_and_min(members, partial(fraction, name=name))[0] for name in CPU_PEERS)
        ours = _mean_and_min(members, fraction)
        leads = _mean_and_min(members, _lead_over_numpy)
        table.add_row(Text(group), *map(_cell, (len(members), *ours, *peers, *leads)))
    table.caption = "Geometric means."
    yield table


def sweep_table(rows: list[Record]) -> Table:
    """Return the table of each constant's best value, and its gain over the default."""
    title = "Constants of ortgpu_helpers/moves/plan/tuning.py"
    table = _table(title, "constant", "width", "now", "best", "gain")
    for row in rows:
        best = min(row["us"], key=row["us"].get)
        gain = ratio(row["us"][row["now"]], row["us"][best])
        width = str(row["width"] or "any")
        table.add_row(row["constant"], width, row["now"], best if gain else "-", _cell(gain))
    return table


def comparison(old: Record, new: Record) -> Table:
    """Return a table that compares the cases that two saved runs share."""
    before = {case["name"]: case for case in old["cases"]}
    pairs = [(before[case["name"]], case) for case in new["cases"] if case["name"] in before]
    title = f"{old['commit']} ({old['card']}) to {new['commit']} ({new['card']})"
    columns = "old us", "new us", "speed-up", "old fraction", "new fraction", "host speed-up"
    table = _table(title, "case", *columns)
    same_card = old["card"] == new["card"]
    for a, b in pairs:
        times = microseconds(a), microseconds(b)
        gain = ratio(*times) if same_card else None
        figures = *times, gain, fraction(a), fraction(b), ratio(a["call_us"], b["call_us"])
        table.add_row(Text(b["name"]), *map(_cell, figures))
    if not same_card:
        table.caption = "The cards differ, so only the fractions compare."
    return table


def plot(run: Record, path: Path) -> None:
    """Save a plot of each contender's fraction of a copy's speed, with one line for each case."""
    from matplotlib.figure import Figure

    cases = run["cases"]
    figure = Figure(figsize=(9, 1.5 + 0.17 * len(cases)), layout="constrained")
    axes = figure.subplots()
    timed = {name for case in cases for name in case.get("times", {})}
    names = [name for name in dict.fromkeys(("ours", *PEERS, *CPU_PEERS)) if name in timed]
    series = {name: [fraction(case, name) for case in cases] for name in names or ["ours"]}
    axes.set(xlabel="speed as a fraction of a copy's", title=run["card"])
    axes.axvline(1, color="grey", linewidth=0.5)
    for marker, (name, values) in zip("os^v+", series.items(), strict=False):
        points = [value or float("nan") for value in values]
        axes.plot(points, range(len(cases)), marker, label=name, markersize=4)
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases], fontsize=7)
    axes.set_ylim(len(cases), -1)
    axes.grid(alpha=0.2)
    figure.legend(loc="outside lower center", ncols=len(series))
    figure.savefig(path, dpi=130)


def _gigabytes_per_second(case: Record) -> float | None:
    """Return our bandwidth. Each byte counts twice, as it is read and written."""
    return ratio(2e-3 * case["bytes"], microseconds(case))


def _lead_over_numpy(case: Record) -> float | None:
    """Return how many times faster than NumPy the slower of our two calls is."""
    ours = max(microseconds(case, name) or 0 for name in ("ours", "array call"))
    return ratio(microseconds(case, "NumPy"), ours)


def _lead_over_cupy(case: Record) -> float | None:
    return lead(case, ["CuPy"])


def _lead_over_copies(case: Record) -> float | None:
    """Return our lead over a copy per input, by wall time, as the host limits that method."""
    return ratio(*(microseconds(case, name, "wall_us") for name in ("ORT (rebuilt)", "ours")))


def _groups(cases: list[Record]) -> dict[str, list[Record]]:
    """Return the cases by group. Stacks of small inputs form a separate group."""
    groups = defaultdict(list)
    for case in cases:
        small = case["group"] == "stack" and case["bytes"] < _SMALL_INPUT_BYTES * case["inputs"]
        groups["stack, inputs under 16 KiB" if small else case["group"]].append(case)
    return groups


def _mean_and_min(
    cases: list[Record], figure: Callable[[Record], float | None]
) -> tuple[float | None, float | None]:
    """Return the geometric mean and the minimum of a figure, over the cases that have it."""
    values = list(filter(None, map(figure, cases)))
    return (geometric_mean(values), min(values)) if values else (None, None)


def _graph_mark(case: Record, name: str) -> str:
    """Return an asterisk if the contender was timed in a CUDA graph."""
    return "*" if case.get("times", {}).get(name, {}).get("method") == "graph" else ""


def _cell(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.2f}"


def _table(title: str, first: str, *others: str) -> Table:
    columns = (Column(name, justify="right") for name in others)
    return Table(Column(first, overflow="fold"), *columns, title=Text(title), box=box.SIMPLE_HEAD)
