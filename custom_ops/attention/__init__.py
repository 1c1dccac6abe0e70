"""Attention over paged caches, and the ops that write those caches."""
