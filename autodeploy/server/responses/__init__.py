"""OpenAI's Responses API. Nothing is stored, so a client sends the whole conversation each time."""
