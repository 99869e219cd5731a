"""Errors that reach the user as one message, without a traceback."""


class UsageError(Exception):
    """Bad usage, bad input, or a missing backend or device. The command exits with status 2."""
