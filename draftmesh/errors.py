import sys


class DraftmeshError(Exception):
    """A problem that the user can fix. The message names the cause, then the remedy."""


class AlreadyReported(Exception):
    """Another process has told the user what went wrong."""


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: object) -> str:
    """Text that came from a user, a file or a peer, made safe for a line of a terminal or a log."""
    return printable(" ".join(str(text).split()))


def report(error: object) -> None:
    print(f"draftmesh: error: {one_line(error)}", file=sys.stderr, flush=True)
