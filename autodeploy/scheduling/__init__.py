"""Queues, KV blocks and memory planning. Integers only: no torch, tokenizer or clock."""
