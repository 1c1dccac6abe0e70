"""Between text and token ids: prompts, chat templates, grammars and replies."""
