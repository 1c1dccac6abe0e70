"""Quantised weights: how they are held, and the matmuls that widen them in registers."""
