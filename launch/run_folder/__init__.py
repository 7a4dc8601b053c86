"""The run folder: its files, their integrity, and resuming from them."""
