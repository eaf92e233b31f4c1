"""Failures that the user can mend."""


class CommandError(Exception):
    """Printed as one line, with no traceback."""
