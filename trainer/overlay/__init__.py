"""Rows that the parts lack, in memory beside them. Samples, degrees and histories see both as one graph."""
