"""Timing forkwise against what one would use in its place, and fitting latency to a machine."""
