"""The base class of the adapters for agent CLIs, and the account that each one resolves."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from git_speculate.agents.protocol import Agent, Launch, Transcript
from git_speculate.agents.routes import Credential, Route
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.network_environment import select_network_variables

logger = get_logger(__name__)


class LaunchContext(NamedTuple):
    """The properties of a race on which a CLI's settings depend."""

    checkout: Path | None = None
    is_filtered: bool = False  # the gateway denies server-side tools
    is_untracked: Callable[[str], bool] = lambda _: False  # takes a path in the checkout


@dataclass
class Account:
    """The routes, variables and settings through which a sandboxed CLI uses the user's account.

    `env`, `settings` and `files` enter the sandbox, so they hold placeholders and no credential.
    """

    description: str
    routes: list[Route]
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = frozendict()
    is_subscription: bool = False
    uses_login: bool = False

    def set_endpoint_variable(self, name: str) -> Account:
        """Put the first route's URL in the variable `name` and in the description. Return self."""
        self.env[name] = self.routes[0].url_in_sandbox
        self.description += f" at {self.routes[0].netloc}"
        return self

    def set_network_env(self, env: Mapping[str, str]) -> None:
        """Make the gateway use the proxy and CA variables in `env` for every route."""
        network_env = select_network_variables(env)
        self.routes = [replace(route, network_env=network_env) for route in self.routes]

    def add_credentials(self, credentials: Sequence[Credential]) -> None:
        self.routes = [
            replace(route, credentials=[*route.credentials, *credentials]) for route in self.routes
        ]

    def add_key(self, variable: str, key: Credential) -> None:
        """Add `key` to every route, and put its placeholder in `variable`."""
        self.add_credentials([key])
        self.env[variable] = key.placeholder

    def add_key_variables(self, env: Mapping[str, str], *names: str) -> list[str]:
        """Add a key for each of `names` that is set in `env`. Return those names."""
        set_names = [name for name in names if env.get(name)]
        for name in set_names:
            self.add_key(name, Credential.from_value(env[name]))
        return set_names

    def add_custom_headers(
        self, env: Mapping[str, str], variable: str, split_pattern: str, separator: str = "\n"
    ) -> None:
        """Replace the values of the `Name: value` list in `env[variable]` with placeholders."""
        for entry in re.split(split_pattern, env.get(variable, "")):
            name, _, value = map(str.strip, entry.partition(":"))
            if name and value:
                self.add_credentials([Credential.from_header(name, value)])
        if keys := [key for key in self.routes[0].credentials if key.header]:
            self.env[variable] = separator.join(f"{key.header}: {key.placeholder}" for key in keys)


@dataclass
class BuiltInAgent(ABC):
    """A CLI that runs with the account, endpoint and model that it would use on the host."""

    name: str
    model: str | None = None
    args: Sequence[str] = ()

    @abstractmethod
    def build_launch(self, context: LaunchContext) -> tuple[Launch, Account]:
        """Return the launch, without the account's routes, variables and files, and the account."""

    @abstractmethod
    def transcript(self) -> Transcript: ...

    def launch(self, context: LaunchContext | None = None) -> Launch:
        try:
            launch, account = self.build_launch(context or LaunchContext())
        except (AttributeError, KeyError, TypeError) as error:  # such as a string for a table
            raise SpeculateError(
                "agent",
                f"{self.name}'s settings do not match its documented schema ({error!r}); "
                f"check them by running `{self.name}`",
            ) from error
        logger.debug("%s uses %s, with model %s", self.name, account.description, launch.model)
        return replace(
            launch,
            env={**account.env, **launch.env},
            files={**launch.files, **account.files},
            routes=account.routes,
            account=account.description,
            is_subscription=account.is_subscription,
            is_built_in=True,
            uses_login=account.uses_login,
        )

    def append_user_options(self, command: str) -> str:
        """Return `command` followed by the user's model and arguments."""
        options = [f"--model={self.model}"] if self.model else []
        return f"{command} {shlex.join([*options, *self.args])}".rstrip()

    def get_option_value(self, *flags: str) -> str | None:
        """Return the value of the first of the user's arguments that is among `flags`."""
        for arg, next_arg in pairwise([*self.args, None]):
            flag, equals, value = str(arg).partition("=")
            if flag in flags:
                return value if equals else next_arg
        return None

    @property
    def requested_model(self) -> str | None:
        return self.get_option_value("--model", "-m") or self.model


def build_agent_launch(agent: Agent, context: LaunchContext) -> Launch:
    return agent.launch(context) if isinstance(agent, BuiltInAgent) else agent.launch()


def format_epoch_seconds(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
