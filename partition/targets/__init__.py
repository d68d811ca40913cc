"""What a model learns and is scored on: labels, and the training, validation and test sets."""
