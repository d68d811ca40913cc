"""Cells as people write them, to missing values, numbers and dates."""
