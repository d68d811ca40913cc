"""User files to parts on disk, and the reader of that format. Internal."""
