"""Checking a mathematical or multiple-choice answer against its gold."""
