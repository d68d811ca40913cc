"""The graph for a process that holds no part, and the calls that servers answer for it."""
