"""Compiled kernels for a training step on a CPU, with their gradients. `ops.py` chooses between them and torch."""
