"""What lets several workers cut one graph: their exchanges, and the stages that they have finished."""
