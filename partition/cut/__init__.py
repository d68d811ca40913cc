"""Chooses the part of each node."""
