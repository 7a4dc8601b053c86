"""Gathering and checking a run's data and settings before any model loads."""
