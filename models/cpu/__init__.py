"""Faster matrix products, attention and memory allocation on CPUs."""
