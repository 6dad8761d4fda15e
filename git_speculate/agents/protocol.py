"""The interface of an agent: how to launch it, and how to parse its output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from git_speculate.agents.routes import Route
from git_speculate.race.result import Quota, Tokens
from git_speculate.util.text import Stream

MAX_REPLY_LENGTH = 16_000  # in characters; a longer reply loses its beginning


@dataclass(frozen=True)
class Launch:
    """How to run an agent. Only `command` is required.

    Paths and globs are relative to the sandbox's HOME, except in `policy`.
    """

    # A shell command that reads its prompt on standard input.
    command: str
    # Variables for this command alone.
    env: Mapping[str, str] = frozendict()
    # Small files, by path, that are written for the command and removed after it.
    files: Mapping[str, str] = frozendict()
    # Values that are redacted in all output.
    secrets: Sequence[str] = ()
    # The URL of a model that the agent connects to directly, with its own credential.
    endpoint: str | None = None
    # Globs of the files to which the agent appends its usage, and a `grep -E` pattern for the
    # relevant lines. Those lines are copied to its stderr.
    session: str = ""
    record: str = ""
    # Globs of other files that the agent writes, which are removed after it exits.
    traces: str = ""
    # The services that it uses through the gateway. `command`, `env` and `files` hold their
    # placeholders and their `url_in_sandbox`.
    routes: Sequence[Route] = ()
    # Hosts that the agent contacts but does not need. They are not reported as blocked.
    dispensable_hosts: Sequence[str] = ()
    # The user's files and directories, such as instructions, by their path in the sandbox.
    copies: Mapping[str, Path] = frozendict()
    # Managed settings: each file's content, by its absolute path.
    policy: Mapping[str, str] = frozendict()
    # Globs of the files that hold its conversation, and the command that resumes it.
    conversation: str = ""
    resume: str = ""
    # Display text for the account that is billed, and whether that has a fixed price.
    account: str | None = None
    is_subscription: bool = False
    model: str | None = None  # None if the agent's CLI chooses
    is_built_in: bool = False  # the agent is one of the CLIs that have an adapter
    uses_login: bool = False  # logging in to the CLI again replaces the credential

    @property
    def direct_urls(self) -> list[str]:
        """The URLs that the user has configured, to which the agent connects without a route."""
        values = [self.endpoint or "", *self.env.values()]
        return [value for value in values if value.startswith(("http://", "https://"))]

    def all_secrets(self) -> list[str]:
        """Return `secrets` and the routes' secrets. Raise SpeculateError if one is unavailable."""
        secrets = list(self.secrets)
        for credential in [*route.credentials for route in self.routes]:
            value = credential.read_value()
            if credential.is_secret:
                secrets.append(value.removeprefix("Bearer "))
        return secrets


class Transcript:
    """The state parsed from one run's output. This base class keeps only the text."""

    # Class attributes, so that a subclass with its own __init__ has them too.
    cost: float | None = None  # in US dollars, if the agent reports it
    model: str | None = None  # if the output names it
    finished = False  # the agent completed its task, regardless of its exit status

    def __init__(self) -> None:
        self.text = ""
        self.tokens = Tokens()
        self.counted_all = False  # the run has ended, and has reported all of its usage
        self.failure: str | None = None
        self.quota: Quota | None = None  # a limit or an outage; it counts if the run then fails
        self.hopeless = False  # the failure is permanent, so the agent must not retry

    def read(self, stream: Stream, lines: str) -> str:
        """Parse the complete `lines` from `stream`, and return the text for the log."""
        if stream == "stdout":
            self.text = (self.text + lines)[-MAX_REPLY_LENGTH:]
        return lines


class Agent(Protocol):
    """A program that takes a prompt and works in a sandbox."""

    name: str

    def launch(self) -> Launch:
        """Return the launch or raise SpeculateError. Called before the race and for each run."""

    def transcript(self) -> Transcript:
        """Return a new parser for the output of one run."""
