"""The base class of the errors that are reported to the user, and their stable codes."""

from typing import Literal

ErrorCode = Literal[
    "usage",
    "config",
    "untrusted",
    "repository",
    "not-found",
    "mismatch",
    "owned",
    "state",
    "git",
    "sandbox",
    "agent",
    "setup",
    "io",
    "internal-error",
]


class SpeculateError(Exception):
    """An expected error. `message` names the cause and the fix; `code` is stable."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code
