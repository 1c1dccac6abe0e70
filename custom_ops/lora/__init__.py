"""The low-rank products of adapters, for batches in which each token has an adapter of its own."""
