"""Faster decoding, matrix products and memory allocation on CPUs."""
