"""A PEFT adapter as a model: it is merged into its base once, and the result loads as any checkpoint does."""
