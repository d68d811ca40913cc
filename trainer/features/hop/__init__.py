"""The stored hop: each node's neighbours' inputs, aggregated once for a graph and then read like features."""
