"""Which seeds a step has, and which neighbours they get."""
