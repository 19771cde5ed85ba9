"""The calls that only Linux has. A port to another system starts here."""

import os
from collections.abc import Callable


def after_fork(function: Callable[[], object]) -> None:
    """Have each forked child call a function first."""
    os.register_at_fork(after_in_child=function)
