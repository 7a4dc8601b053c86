"""Teach a language model when to split its reasoning into threads."""
