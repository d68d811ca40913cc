"""Writes the graph.yaml of a database, or of a folder of tables."""
