"""Reads rows that the parts lack, at scoring time, as `partition --like` would read them."""
