"""Readers of other tools' formats. Each yields a `Description`, as graph.yaml does."""
