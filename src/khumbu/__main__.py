"""Entry point for `python -m khumbu`."""

from khumbu.cli.main import main

main()
