"""The commands that describe, label, cut and inspect a graph."""
