"""What is learned: node labels, links, edge labels or graph labels."""
