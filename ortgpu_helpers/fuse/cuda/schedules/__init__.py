"""Lists the schedules by name. Of two with the same estimate, the earlier one is taken.

Each entry takes a `ScheduleInput`, and returns a candidate or raises `NotFusable`.
"""

from collections.abc import Callable

from ...backend import Candidate
from ..schedule import ScheduleInput
from .block import BlockSchedule, EightRowSchedule
from .grid import GridSchedule, WideGridSchedule
from .products_first import ProductsFirst
from .scan import ScanSchedule
from .thread import ThreadSchedule
from .warp import WarpSchedule

SCHEDULES: dict[str, Callable[[ScheduleInput], Candidate]] = {
    "thread": ThreadSchedule,
    "warp": WarpSchedule,
    "scan": ScanSchedule,
    "block": BlockSchedule,
    "block of 8 rows": EightRowSchedule,
    "products first": ProductsFirst,
    "grid": GridSchedule,
    "wide grid": WideGridSchedule,
}
