"""How an encoder turns hidden states into embeddings and scores."""
