"""The commands of `python -m shardemb`."""
