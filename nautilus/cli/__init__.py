"""The command line."""

from nautilus.cli.app import main

__all__ = ["main"]
