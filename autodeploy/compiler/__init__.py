"""From a model and its settings to a program, a memory plan and a loaded network."""
