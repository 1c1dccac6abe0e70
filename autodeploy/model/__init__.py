"""Trace a transformers model and read its weights."""
