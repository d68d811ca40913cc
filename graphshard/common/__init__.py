"""Plumbing that knows nothing of graphs: files, settings, machine limits, child processes."""
