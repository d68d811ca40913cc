"""Reads databases through ADBC, and keeps copies of their tables in a fixed order."""
