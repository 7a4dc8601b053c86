"""The `countdown` task."""
