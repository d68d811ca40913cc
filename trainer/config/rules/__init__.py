"""Defaults from the data: rules from a graph's statistics to settings, each with its reason. No torch."""
