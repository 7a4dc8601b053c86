"""Rendering results for people: in a terminal, as HTML and as a model card."""
