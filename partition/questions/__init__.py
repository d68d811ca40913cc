"""`graphshard labels`: from a question about the future, in SQL, to a table of labels over time."""
