"""Estimating the memory and traffic of a run, and recommending a sharding."""
