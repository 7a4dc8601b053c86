"""Logging a run's metrics to `metrics.jsonl` and to W&B."""
