"""Traces from a teacher model, which solves problems and marks the threads of solutions."""
