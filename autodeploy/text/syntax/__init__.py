"""How a model writes reasoning and tool calls, learned from its chat template."""
