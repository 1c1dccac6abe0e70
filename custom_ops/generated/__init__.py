"""Kernels that are written at compile time, for the chains of small ops that no tuned kernel takes."""
