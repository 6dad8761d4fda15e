"""The events of a running race, which `--events` prints as JSON Lines."""

from msgspec import Struct

from git_speculate.config.options import Budget
from git_speculate.race.result import Candidate, SpeculationResult, Tokens
from git_speculate.util.errors import ErrorCode


class _BaseEvent(Struct, rename="camel", kw_only=True, tag_field="type"):
    """The fields of every event: a `type`, and the version of its schema."""

    version: int = 1

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class RaceEvent(_BaseEvent, tag="race"):
    """The race has been saved. It precedes every event about a candidate."""

    id: str
    candidates: list[Candidate]
    budget: Budget
    tokens: Tokens


class ProgressEvent(_BaseEvent, tag="progress"):
    """A message for the user. The next message replaces a `transient` one."""

    message: str
    transient: bool = False


class CandidateEvent(_BaseEvent, tag="candidate"):
    """A candidate's status changed."""

    candidate: Candidate


class ActivityEvent(_BaseEvent, tag="activity"):
    """A candidate's current activity and usage, and the race's total usage."""

    key: str
    text: str
    tokens: Tokens
    race_tokens: Tokens
    cost: float | None = None
    race_cost: float | None = None


class ResultEvent(_BaseEvent, tag="result"):
    """The last event."""

    result: SpeculationResult


class Error(Struct):
    """The code and the message of a failed command."""

    code: ErrorCode
    message: str


class ErrorEvent(_BaseEvent, tag="error"):
    """The last event of a command that fails. The Python API raises instead."""

    error: Error


Event = RaceEvent | ProgressEvent | CandidateEvent | ActivityEvent | ResultEvent
