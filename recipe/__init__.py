"""How the shipped policy is made. Run `python -m recipe --help`."""
