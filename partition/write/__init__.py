"""Writes the parts, and publishes their folder whole."""
