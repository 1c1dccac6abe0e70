"""From the messages that a client sends to the token ids of a prompt."""
