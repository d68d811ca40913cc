"""`train` and `predict` from settings to files, for the commands and the Python functions alike."""
