"""The ops that a vision tower calls. It runs eagerly, so they take any number of patches."""
