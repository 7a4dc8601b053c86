"""Writing files atomically, and replacing only those that forkwise wrote."""
