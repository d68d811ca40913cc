"""Training settings, and their checks against a graph. Nothing here imports torch."""
