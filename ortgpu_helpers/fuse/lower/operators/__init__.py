"""The one table that both accepts and translates operators. If, Loop and Scan are in `control`."""

from ..builder import Operator
from . import elementwise, indexing, layers, layout, products, reductions, top_k

OPERATORS: dict[str, Operator] = {
    **elementwise.OPERATORS,
    **reductions.OPERATORS,
    **products.OPERATORS,
    **top_k.OPERATORS,
    **layout.OPERATORS,
    **indexing.OPERATORS,
    **layers.OPERATORS,
}
