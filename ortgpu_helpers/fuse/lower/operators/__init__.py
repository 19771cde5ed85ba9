"""The one table that both accepts and translates operators. If, Loop and Scan are in `lower`."""

from ..builder import Operator
from . import elementwise, indexing, layers, layout, reductions

OPERATORS: dict[str, Operator] = {
    **elementwise.OPERATORS,
    **reductions.OPERATORS,
    **layout.OPERATORS,
    **indexing.OPERATORS,
    **layers.OPERATORS,
}
