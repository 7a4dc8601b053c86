"""Decoding on a model in this process, with one KV cache for all threads."""
