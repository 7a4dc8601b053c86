"""Tasks, which supply problems, traces and verdicts, and their held-out splits."""
