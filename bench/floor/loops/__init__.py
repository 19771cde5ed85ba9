"""The loops, grouped by kind. At real sizes, stock ORT runs each in about 10 us to 100 ms."""

from . import decoders, indexing, narrow, networks, short, signals

LOOPS = [
    *signals.LOOPS,
    *networks.LOOPS,
    *indexing.LOOPS,
    *narrow.LOOPS,
    *short.LOOPS,
    *decoders.LOOPS,
]
