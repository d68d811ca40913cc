"""What is learned: node labels, links or graph labels."""
