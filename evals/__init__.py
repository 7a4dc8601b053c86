"""Scoring a model on held-out data, and comparing it with baselines."""
