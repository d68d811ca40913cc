"""What the user sees of a job: the terminal, HTML pages and TensorBoard."""
