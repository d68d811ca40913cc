"""Columns of any kind, to features: guess the kinds, fit an encoder to each, and apply it."""
