"""Times transpose, concatenate and stack beside a plain copy and other libraries.

A *case* is one call with its shapes. A *workload* is a case with its data on a device. A
*contender* is anything that is timed on a workload, and a *peer* is a contender from another
library. A *record* is the dictionary of one case's results, as the JSON file stores it.

`cases` defines the cases. `cpu` times them on the CPU, and `workload`, `contenders`, `timing` and
`sweep` time them on a GPU. `host` times the host's part of a GPU call. `report` shows the records.
"""
