"""Accuracy through lm-eval, held to the registry's references."""
