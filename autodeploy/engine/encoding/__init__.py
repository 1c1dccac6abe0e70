"""Embeddings, class scores and rerankings. Only encoder.py needs torch; the rest may run in a client's process."""
