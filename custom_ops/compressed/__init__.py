"""Attention to a window of tokens, and to one compressed entry for each earlier group of tokens."""
