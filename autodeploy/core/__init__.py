"""Plain data that every layer shares, and the disk cache."""
