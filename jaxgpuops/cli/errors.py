"""Failures that the user can mend."""

from pathlib import Path


class CommandError(Exception):
    """Printed as one line, with no traceback."""

    @classmethod
    def from_file(cls, verb: str, path: Path, error: Exception) -> "CommandError":
        return cls(f"can't {verb} {path}: {getattr(error, 'strerror', None) or error}.")


def check_readable(path: Path) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        raise CommandError.from_file("read", path, error) from None


def check_writable(path: Path) -> None:
    """Fails now, rather than after the work. It leaves an empty file where there was none."""
    try:
        path.open("a").close()
    except OSError as error:
        raise CommandError.from_file("write", path, error) from None
