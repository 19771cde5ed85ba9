"""Tools for changing a graph, which the rewrites and the repairs share.

`build` adds nodes, `loop` changes the inputs and outputs of loops and redirects values, and `names`
makes names unique once the edits are done.
"""
