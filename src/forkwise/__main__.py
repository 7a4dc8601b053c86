"""The entry point of `python -m forkwise`, which is how launchers start it."""

from forkwise.cli.main import main

main()
