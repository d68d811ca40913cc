"""The stored format and its reader. Servers and trainers import nothing else from `partition`."""
