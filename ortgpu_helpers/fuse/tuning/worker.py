"""The process that builds one short list.

It reads a pickled `Order` from its standard input, and writes a pickled `builds.Delivery` to
its standard output. Being another process, it takes no GIL from the caller, and can run at a low
priority and be ended at any moment.
"""

import os
import pickle
import sys
import warnings

from ... import imports
from ...device import children


def main() -> None:
    children.serve_parent()
    result = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Stray prints must not spoil the result.

    imports.load("fuse.tuning.builds")
    from ...device import counters
    from ...device.base import DeviceError
    from .builds import Delivery
    from .short_list import build_short_list
    from .verdicts import ShortList

    order = pickle.load(sys.stdin.buffer)
    with counters.counting() as counts, warnings.catch_warnings(record=True) as caught:
        try:
            outcome: ShortList | str = build_short_list(order)
        except DeviceError as error:
            outcome = str(error)
    messages = tuple(str(warning.message) for warning in caught if warning.category is UserWarning)
    with result:
        pickle.dump(Delivery(outcome, counts["compiles"], messages), result)


if __name__ == "__main__":
    main()
