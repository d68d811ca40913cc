"""The public functions that start or join a job, and the loaded model."""
