"""Merging by activations from start to end: sampling its tokens, fitting, and checking."""
