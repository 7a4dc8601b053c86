"""`python -m forkwise`, which is the form that launchers take."""

from forkwise.cli.main import main

main()
