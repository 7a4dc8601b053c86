"""Checking a program against its unit tests."""
