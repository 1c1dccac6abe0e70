"""From a weightless transformers model to a checked FX graph."""
