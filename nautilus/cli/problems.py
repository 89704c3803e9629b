"""Errors that only the command line has."""

from nautilus.errors import NautilusError

DEVICE_LOST = 75  # the exit status of a search that a new process can go on with


class UserCodeFailed(NautilusError):
    """The message is the user's own traceback."""
