"""From bytes to typed columns: text, Parquet and matrix files."""
