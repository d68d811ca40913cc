"""From the stored columns of a row to the inputs of a model."""
