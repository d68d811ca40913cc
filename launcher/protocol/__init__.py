"""The channel between launcher, agents and trainers, and its messages."""
