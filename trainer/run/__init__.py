"""The run folder: checkpoints, logs, metrics and timing."""
