"""Exact figures of each node's and pair's past, as inputs for seeds that have times."""
