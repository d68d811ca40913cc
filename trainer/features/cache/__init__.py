"""Copies of remote rows that a host's trainers share: fixed ones on a fast link, and else those wanted soonest."""
