"""graph.yaml and the options of `partition`."""
