"""Text tables with a separator: their layout, their quotes and their rows."""
