"""The trace, its text form, its critical path, its packed layout, and users' files."""
