"""Tools for changing a graph, which the rewrites and the repairs share."""
