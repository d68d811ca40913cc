"""A trained model that answers in one process, holds no table in a file, and takes rows that the parts lack."""
