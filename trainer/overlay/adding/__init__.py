"""Checks new rows against a graph, and works out the nodes and edges that `partition` would have made of them."""
