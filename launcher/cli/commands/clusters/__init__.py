"""The commands that set up, check and use a cluster."""
