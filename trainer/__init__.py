"""Loaders, models, tasks and the training loop. Internal: the public names are in `graphshard`."""
