"""The `code` task."""
