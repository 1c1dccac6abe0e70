"""Layers that keep a state for each sequence."""
