"""The tasks that come with forkwise. `tasks/registry.py` lists them."""
