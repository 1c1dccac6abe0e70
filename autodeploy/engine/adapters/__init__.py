"""The adapters of a running model, on both sides of the engine."""
