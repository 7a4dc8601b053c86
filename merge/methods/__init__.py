"""The merge methods, as functions of the updates to one weight matrix."""
