"""The commands that train a model, and use it."""
