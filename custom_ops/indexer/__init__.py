"""The indexer of sparse attention, which selects the keys that each token attends to."""
