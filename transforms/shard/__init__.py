"""The transform that splits a graph over ranks."""
