"""GCWM, and merging of whole checkpoints."""
