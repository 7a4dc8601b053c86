"""Turning the rows of users' files into problems."""
