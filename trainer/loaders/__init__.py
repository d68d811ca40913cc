"""Builds batches ahead of the training step, and converts them for DGL and PyG."""
