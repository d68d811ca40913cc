"""From columns to nodes and edges."""
