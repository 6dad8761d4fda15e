"""Finding credentials, and removing them from output, stored data and diagnostics."""

import os
import re
import threading
from collections.abc import Iterable, Mapping

MIN_SECRET_LENGTH = 8  # a shorter value also occurs in ordinary text
_MIN_UNAMBIGUOUS_LENGTH = 24  # source code does not contain such a value by chance
_REDACTED = "[redacted]"

_SECRET_VARIABLE = re.compile(
    r"KEY|TOKEN(?!S)|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|HEADERS|_PAT$", re.IGNORECASE
)
_URL_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/@]+)@")  # many clients accept a space in it
# A credential that only its context identifies: TOKEN=x, --password x, or an HTTP header.
_LABELLED_SECRET = re.compile(
    r"""( (?: key | token | secret | passw(?:or)?d | credential ) ["']? =
        | -- [\w-]{0,40} (?: key | token | secret | password ) [ ]
        | \b (?: bearer | basic ) [ ] (?= [\w.~+/=-]{16} )
        | (?: api-key | private-token | authorization ) : [ ] (?! bearer | basic ) (?: token [ ] )?
        ) ["']* [^\s"'&]+""",
    re.IGNORECASE | re.VERBOSE,
)


def is_secret_variable(name: str) -> bool:
    """Return whether `name` suggests that an environment variable or setting is a credential."""
    return bool(_SECRET_VARIABLE.search(name))


def find_url_passwords(text: str) -> list[str]:
    return _URL_PASSWORD.findall(text)


def strip_url_credentials(text: str) -> str:
    """Remove `user:password@` from every URL in `text`."""
    return _URL_USERINFO.sub("", text)


def find_variable_secrets(env: Mapping[str, str]) -> list[str]:
    """Return the values in `env` with a credential's name, and the passwords in its URLs."""
    secrets = []
    for name, value in env.items():
        if is_secret_variable(name):
            secrets.append(value)
        secrets += find_url_passwords(value)
    return secrets


def mask_secrets(
    data: bytes, secrets: Iterable[bytes], min_length: int = MIN_SECRET_LENGTH
) -> bytes:
    """Overwrite `secrets` in `data` with asterisks. Lengths are kept, so framing stays valid."""
    for secret in secrets:
        if len(secret) >= min_length:
            data = data.replace(secret, b"*" * len(secret))
    return data


class Secrets:
    """A set of secret values, each of which is also added to `parent`. Thread-safe."""

    def __init__(self, values: Iterable[str] = (), parent: Secrets | None = None) -> None:
        self._parent = parent
        self.values: list[str] = []  # replaced and never mutated, so readers need no lock
        self._lent_values: set[str] = set()
        self._lock = threading.Lock()
        self.add_credentials(values)

    def add_credentials(self, values: Iterable[str]) -> None:
        # Output is redacted line by line, so each line of a value is a secret of its own.
        lines = {line for value in values for line in value.splitlines()}
        lines = {line for line in lines if len(line) >= MIN_SECRET_LENGTH}
        with self._lock:
            # Longest first, since one value can contain another.
            self.values = sorted({*self.values, *lines}, key=len, reverse=True)
        if self._parent:
            self._parent.add_credentials(lines)

    def add_lent_values(self, values: Iterable[str]) -> None:
        """Add text from the files that .worktreeinclude lends, which is only redacted."""
        new_values = set(values) - set(self.values)
        with self._lock:
            self._lent_values = self._lent_values | new_values
        self.add_credentials(new_values)

    @property
    def unambiguous_credentials(self) -> list[str]:
        """The credentials that are long enough for a commit that contains one to be rejected."""
        return [
            value
            for value in self.values
            if value not in self._lent_values and len(value) >= _MIN_UNAMBIGUOUS_LENGTH
        ]

    def redact_secrets(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, _REDACTED)
        return text


# The parent of each race's secrets, since a crash log is written after its race has ended.
process_secrets = Secrets()


def redact_diagnostic(text: str) -> str:
    """Redact a log record or a traceback, which can quote any argument, URL or variable."""
    text = process_secrets.redact_secrets(text)
    text = Secrets(find_variable_secrets(os.environ)).redact_secrets(text)
    text = _URL_USERINFO.sub(f"{_REDACTED}@", text)
    return _LABELLED_SECRET.sub(rf"\1{_REDACTED}", text)
