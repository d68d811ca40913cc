"""`tune`: a search over the settings of `train`, judged on validation."""
