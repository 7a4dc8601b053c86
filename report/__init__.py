"""Evaluation, and what a run reports."""
