"""Chooses how to run a loop by measuring, while runs go on by the best way that is ready.

    tuned_loop   one node: for each size class it builds, tries and then settles
    sizes        the size classes, and the shorter runs that trials use
    short_list   lowers the loop, and compiles the candidates that are worth a trial
    builds       has a `worker` process do that, and collects its result
    trial        times the kernels against the plain loop, on a run's real inputs
    agreement    tells a wrong kernel from rounding
    verdicts     the outcome of a trial, and its place in the disk cache

This file imports nothing, so that a worker can watch its parent before its own slow imports.
"""
