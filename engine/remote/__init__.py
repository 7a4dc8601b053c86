"""Decoding on an inference server that takes whole requests."""
