"""The place that --checkpoints names: whose it is, and its lock."""
