"""The reasons for a model's predictions, by integrated gradients. See docs/explain.md."""
