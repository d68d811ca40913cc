"""Compiled loops: sampling, row copies and relabelling."""
