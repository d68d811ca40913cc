"""What `graphshard.load` gives a model with: questions, their answers in one batch, and kept rows."""
