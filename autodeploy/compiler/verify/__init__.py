"""Check that a transform keeps a graph's results."""
