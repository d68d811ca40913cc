"""Exact evaluation, with every neighbour."""
