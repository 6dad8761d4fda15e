"""The saved state of a race. docs/state.md describes the format, whose keys are the field names.

The types are frozen. A transition returns a new Race, so each Race is a snapshot that no other
thread can change.
"""

from copy import replace
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from git_speculate.config.options import Budget
from git_speculate.race.result import (
    BaselineCheck,
    Changes,
    Commit,
    Host,
    Judgement,
    Quota,
    ReasonCode,
    Review,
    Tokens,
    Uncommitted,
)

STATE_FORMAT_VERSION = 2
BRANCH_PREFIX = "outpost/speculation/"
# msgspec omits an empty frozendict from the JSON only if it is the default object itself.
NO_DEFERRED_CANDIDATES: frozendict[str, Quota] = frozendict()

AttemptPhase = Literal["agent", "validation", "closing", "closed"]
StopCause = Literal["abort", "budget", "error"]
Verdict = Literal["accepted", "rejected", "failed", "cancelled", "quota"]


class StateRecord(Struct, rename="camel", omit_defaults=True, frozen=True):
    """A part of the saved state."""


class ValidationRecord(StateRecord, frozen=True):
    """One run of the validation, on one commit."""

    commit: str
    passed: bool
    started_at: float
    seconds: float
    output: str = ""  # its last lines


class CommittedWork(NamedTuple):
    """A candidate's commit, with its history and its diff statistics."""

    commit: str
    commits: tuple[Commit, ...]
    changes: Changes


class DiffMetrics(StateRecord, frozen=True):
    """A finalist's diff, without its tests, compared with those of the other finalists."""

    agreement: float
    lines: int
    changes_code: bool  # and not only comments or prose


class CrossTestPair(NamedTuple):
    """One commit's code with another's tests. Either may be the baseline."""

    code: str
    tests: str


class Turn(StateRecord, frozen=True):
    """One run of the agent, and the results of the checks on its commit."""

    started_at: float
    by_user: bool = False  # no agent ran: the user validated or picked a commit
    tokens: Tokens = field(default_factory=Tokens)
    cost: float | None = None
    text: str = ""
    value: Any = None
    commit: str | None = None
    commits: tuple[Commit, ...] = ()
    changes: Changes | None = None
    validations: tuple[ValidationRecord, ...] = ()
    has_tests: bool = False  # the commit adds or changes tests
    # build files without whose changes it fails
    required_build_files: tuple[str, ...] = field(default=(), name="needsOwn")
    validated_with: str | None = None  # a command of the user's, in place of the race's
    changed_by_validation: tuple[str, ...] = ()
    diff_metrics: DiffMetrics | None = field(default=None, name="measures")
    score: float | None = None
    review: Review | None = None
    verdict: Verdict | None = None
    reason_code: ReasonCode | None = None
    reason: str | None = None

    @property
    def passed_at(self) -> float:
        ends = [run.started_at + run.seconds for run in self.validations]
        return max(ends, default=self.started_at)


class Attempt(StateRecord, frozen=True):
    """One run of one candidate: its first turn, and a turn for each repair."""

    key: str
    number: int
    branch: str
    started_at: float
    turns: tuple[Turn, ...]
    phase: AttemptPhase = "agent"
    # the infrastructure failed, so `resume` replays it
    is_retryable: bool = field(default=False, name="lost")
    picked: bool = False  # the user made it the winner
    quota: Quota | None = None
    model: str | None = None
    subscription: bool = False
    blocked_hosts: tuple[str, ...] = ()
    layered: bool = False
    # a commit, and its child with the uncommitted files
    stash: tuple[str, str] | None = field(default=None, name="setAside")
    cleanup: Literal["done", "pending"] | None = None
    resource_id: str | None = None  # the sandbox that did not close
    directory: str | None = None
    retained: bool = False  # its worktree stays
    uncommitted: Uncommitted | None = None
    unsaved: tuple[str, ...] = ()  # files too large or unreadable to save
    # an error in saving its work, with where that work is
    cleanup_error: str | None = field(default=None, name="trouble")
    seconds: float | None = None

    @property
    def name(self) -> str:
        return f"{self.key}.{self.number}"

    @property
    def worktree_name(self) -> str:
        return self.key if self.number == 1 else self.name

    @property
    def turn(self) -> Turn:
        """The current turn, or else the last one."""
        return self.turns[-1]

    @property
    def verdict(self) -> Verdict | None:
        return self.turn.verdict

    @property
    def reason(self) -> str | None:
        return "\n".join(filter(None, (self.turn.reason, self.cleanup_error))) or None

    @property
    def commit(self) -> str | None:
        return self.turn.commit

    @property
    def repairs(self) -> int:
        return sum(not turn.by_user for turn in self.turns[1:])

    @property
    def tokens(self) -> Tokens:
        return sum((turn.tokens for turn in self.turns), Tokens())

    @property
    def cost(self) -> float | None:
        return _compute_total_cost([(turn.tokens, turn.cost) for turn in self.turns])

    @property
    def ended_at(self) -> float:
        return self.started_at + (self.seconds or 0)

    @property
    def is_mergeable(self) -> bool:
        """Whether the guard lets its commit be merged."""
        return self.verdict == "accepted" or self.picked

    @property
    def is_finalized(self) -> bool:
        """Whether its commits are imported and no sandbox uses its worktree."""
        return self.phase == "closed" and self.cleanup != "pending"


class Owner(StateRecord, frozen=True):
    """A coordinator. Its token is in the name of every sandbox that it opens."""

    machine: str
    token: str

    def get_sandbox_name(self, role: str) -> str:
        return f"speculate-{self.token}-{role}"


class Ancestry(StateRecord, frozen=True):
    """The candidate whose work is a race's baseline, and which checks that work has passed."""

    race: str
    key: str
    root: str  # the user's own commit, on which the chain of races is based
    unchecked_since: str  # the last commit that passed the checks; later work has not
    # the tests of `unchecked_since` fail, and are still the task
    has_failing_tests: bool = field(default=False, name="owesTests")


class Race(StateRecord, frozen=True):
    """One task, its candidates, and all their attempts."""

    format: int
    id: str
    baseline: str
    started_at: float
    title: str
    # each key, in declaration order, with its agent
    agents: frozendict[str, str | None] = field(name="entrants")
    budget: Budget
    host: Host
    parent: Ancestry | None = None
    named: bool = False
    needs_python: bool = False  # it has callables or objects, which cannot be saved
    # false in format 1, and where the validation is a callable
    uses_evidence: bool = field(default=False, name="weighsEvidence")
    owner: Owner | None = None
    finished: bool = False
    waiting: tuple[str, ...] = ()
    withdrawn: tuple[str, ...] = ()  # the candidates that the user stopped
    # deferred by another race's usage limit
    deferred: frozendict[str, Quota] = field(default=NO_DEFERRED_CANDIDATES, name="held")
    attempts: tuple[Attempt, ...] = ()
    sandboxes: tuple[str, ...] = ()  # the names of those that may exist
    winner: str | None = None
    win_reason: str | None = None
    stop: StopCause | None = None
    # the budget kept a candidate from starting
    is_admission_closed: bool = field(default=False, name="refused")
    error: str | None = None
    error_code: ReasonCode | None = None
    baseline_check: BaselineCheck | None = None
    cross_tests: frozendict[str, frozendict[str, bool]] = frozendict()  # [code][tests]: passed
    judgement: Judgement | None = None
    review_tokens: Tokens | None = None
    review_cost: float | None = None

    @property
    def root_commit(self) -> str:
        """The user's own commit, on which this race and its ancestors are based."""
        return self.parent.root if self.parent else self.baseline

    @property
    def has_user_baseline(self) -> bool:
        return self.baseline == self.root_commit

    @property
    def tokens(self) -> Tokens:
        return sum((attempt.tokens for attempt in self.attempts), Tokens())

    @property
    def cost(self) -> float | None:
        """The cost of agents, reviewers and judges, or None unless all of it has a price."""
        usages = [(attempt.tokens, attempt.cost) for attempt in self.attempts]
        return _compute_total_cost([*usages, (self.review_tokens or Tokens(), self.review_cost)])

    @property
    def unclosed_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.phase != "closed"]

    @property
    def needs_cleanup(self) -> bool:
        """Whether a sandbox may still exist, or an attempt's work is not yet imported."""
        return bool(self.sandboxes) or not all(attempt.is_finalized for attempt in self.attempts)

    @property
    def latest_attempts(self) -> dict[str, Attempt]:
        """The last attempt of each candidate that has one, in declaration order."""
        last = {attempt.key: attempt for attempt in self.attempts}
        return {key: last[key] for key in self.agents if key in last}

    def get_cross_test_result(self, pair: CrossTestPair) -> bool | None:
        """Return whether the validation passed on `pair`, or None if it has not run."""
        return self.cross_tests.get(pair.code, frozendict()).get(pair.tests)

    def get_attempt(self, attempt_name: str) -> Attempt:
        return next(attempt for attempt in self.attempts if attempt.name == attempt_name)

    def get_branch_name(self, key: str, attempt_number: int | None = None) -> str:
        """Return the branch of `key`. After a replay, each attempt has a numbered branch."""
        branch = f"{BRANCH_PREFIX}{self.id}/{key}"
        return f"{branch}/{attempt_number}" if attempt_number else branch


class Reason(NamedTuple):
    """A cause: a stable code for programs, and a sentence for users."""

    code: ReasonCode
    text: str


class Outcome(NamedTuple):
    """A verdict, and unless it is `accepted`, the reason for it."""

    verdict: Verdict
    reason: Reason | None = None
    quota: Quota | None = None
    is_retryable: bool = False  # the infrastructure failed, so `resume` replays it
    feedback: str | None = None  # the repair turn's prompt, if more detailed than the reason


ACCEPTED_OUTCOME = Outcome("accepted")


def create_rejected_outcome(
    code: ReasonCode, message: str, *, feedback: str | None = None
) -> Outcome:
    return Outcome("rejected", Reason(code, message), feedback=feedback)


def create_failed_outcome(code: ReasonCode, message: str, *, is_retryable: bool = False) -> Outcome:
    return Outcome("failed", Reason(code, message), is_retryable=is_retryable)


def create_quota_outcome(quota: Quota, message: str) -> Outcome:
    return Outcome("quota", Reason("quota", message), quota)


def replace_attempt(race: Race, attempt_name: str, /, **changes: Any) -> Race:
    attempts = list(race.attempts)
    index = [attempt.name for attempt in attempts].index(attempt_name)
    attempts[index] = replace(attempts[index], **changes)
    return replace(race, attempts=tuple(attempts))


def replace_last_turn(race: Race, attempt_name: str, /, **changes: Any) -> Race:
    *earlier, last = race.get_attempt(attempt_name).turns
    return replace_attempt(race, attempt_name, turns=(*earlier, replace(last, **changes)))


def _compute_total_cost(usages: list[tuple[Tokens, float | None]]) -> float | None:
    """Return the sum of the costs, or None if there are none or some tokens have no price."""
    if any(cost is None and tokens.total for tokens, cost in usages):
        return None
    costs = [cost for _, cost in usages if cost is not None]
    return round(sum(costs), 9) if costs else None
