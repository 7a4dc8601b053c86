"""The task interface, the built-in tasks and trace synthesis."""
