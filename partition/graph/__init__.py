"""From columns to nodes, edges, labels and splits."""
