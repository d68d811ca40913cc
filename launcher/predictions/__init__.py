"""The launcher's side of `predict`: queries in, and one file of rows out."""
