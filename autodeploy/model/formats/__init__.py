"""The formats in which checkpoints store quantised weights."""
