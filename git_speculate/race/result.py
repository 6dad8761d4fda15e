"""The result document. Its JSON has camel-case keys, and omits fields at their defaults."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

RaceStatus = Literal[
    "winner", "aborted", "budget-exhausted", "quota", "no-winner", "running", "interrupted"
]
CandidateStatus = Literal[
    "winner",
    "rejected",
    "failed",
    "cancelled",
    "skipped",
    "quota",
    "waiting",
    "running",
    "validating",
]
Evidence = Literal["proven", "unproven"]
ReasonCode = Literal[
    # It was rejected.
    "no-change",
    "off-baseline",
    "protected-path",
    "lent-file",
    "credential",
    "submodule",
    "filtered-path",
    "no-answer",
    "setup-failed",
    "validation-failed",
    "cannot-run",
    "needs-setup",
    "tests-changed",
    "review-rejected",
    "picked",
    # It passed, and did not win.
    "runner-up",
    "undecided",
    # It failed.
    "agent-failed",
    "scorer-failed",
    "reviewer-failed",
    "callable-failed",
    "sandbox-lost",
    "sandbox-not-closed",
    "error",
    # It was stopped, or never started.
    "rival-won",
    "aborted",
    "interrupted",
    "quota",
    "attempt-budget",
    "token-budget",
    "cost-budget",
    "usage-unknown",
    "race-error",
]


class JsonDocument(Struct, rename="camel", omit_defaults=True):
    """A part of what `--json` prints."""


class Tokens(Struct, rename="camel", frozen=True):
    """Token counts. `input` excludes cached tokens. Unless `complete`, they are lower bounds."""

    input: int = 0
    cached: int = 0
    cache_created: int = 0
    output: int = 0
    complete: bool = True

    def __add__(self, other: Tokens) -> Tokens:
        return Tokens(
            self.input + other.input,
            self.cached + other.cached,
            self.cache_created + other.cache_created,
            self.output + other.output,
            self.complete and other.complete,
        )

    def since(self, earlier: Tokens) -> Tokens:
        """Return the increase of this running total over `earlier`."""
        return Tokens(
            self.input - earlier.input,
            self.cached - earlier.cached,
            self.cache_created - earlier.cache_created,
            self.output - earlier.output,
            self.complete,
        )

    @property
    def total(self) -> int:
        return self.input + self.cached + self.cache_created + self.output


UNKNOWN_TOKENS = Tokens(complete=False)


class AgentUsage(NamedTuple):
    """The usage of one run of an agent so far."""

    tokens: Tokens = Tokens()
    cost: float | None = None  # US dollars at list prices; None where no price is known
    model: str | None = None
    subscription: bool = False  # a plan pays for it, so the cost is not billed


class Usage(JsonDocument):
    """A race's usage. `cost` includes reviewers and judges, and `tokens` does not."""

    attempts: int
    tokens: Tokens
    cost: float | None = None


class Quota(JsonDocument):
    """A usage or rate limit. `reset_at` is an RFC 3339 time in UTC."""

    message: str
    reset_at: str | None = None


class Commit(JsonDocument):
    """One of the commits that a candidate made."""

    oid: str
    subject: str


class AgentResult(JsonDocument):
    """An agent's reply and commits. `value` is its typed answer, if one was requested."""

    text: str
    commits: list[Commit]
    usage: Tokens
    value: Any = None


class Changes(JsonDocument):
    """A commit's diff against the baseline. `tests` are the changed tests and test settings."""

    files: int
    added: int
    deleted: int
    tests: list[str]


class Review(JsonDocument):
    """A reviewer's verdict on one commit."""

    approved: bool
    reason: str


class Judgement(JsonDocument):
    """The judge's choice, or without a `key`, why it made none."""

    reason: str
    key: str | None = None
    quota: Quota | None = None


class BaselineCheck(JsonDocument):
    """The result of the validation on the baseline."""

    status: Literal["passes", "fails", "cannot-run"]
    output: str


class RivalTests(JsonDocument):
    """The keys of the proven rivals whose tests a candidate's code passed, and failed."""

    passed: list[str]
    failed: list[str]


class Uncommitted(JsonDocument):
    """An agent's uncommitted changes, saved as a child of its commit."""

    ref: str
    commit: str
    files: int  # the number of changed files


class Candidate(JsonDocument):
    """The current state of one attempt of a candidate. `attempt` is 0 until it starts."""

    key: str
    branch: str
    attempt: int
    status: CandidateStatus
    accepted: bool
    agent: str | None = None
    reason: str | None = None
    commit: str | None = None
    score: float | None = None
    cleanup: Literal["done", "pending"] | None = None
    resource_id: str | None = None
    directory: str | None = None
    retained_directory: str | None = None
    quota: Quota | None = None
    error: str | None = None
    result: AgentResult | None = None
    changes: Changes | None = None
    review: Review | None = None
    repairs: int = 0
    started_at: float | None = None
    seconds: float | None = None
    reason_code: ReasonCode | None = None
    model: str | None = None
    cost: float | None = None
    subscription: bool = False  # the cost is a list price that a plan covers
    blocked_hosts: list[str] = []
    evidence: Evidence | None = None
    rival_tests: RivalTests | None = None
    needs_own: list[str] = []  # build files without whose changes it fails
    fails_old_tests: bool = False  # where the baseline passes, and it has changed those tests
    validated_with: str | None = None  # the command that `validate` ran in place of the race's
    changed_by_validation: list[str] = []  # tracked files; the commit has none of those changes
    uncommitted: Uncommitted | None = None
    unsaved: list[str] = []  # files too large or unreadable to save, which only its worktree has


class HostSnapshot(JsonDocument):
    """The user's checkout at one moment. The fingerprint covers its uncommitted files."""

    head: str
    branch: str | None
    dirty: bool
    fingerprint: str


class Host(JsonDocument):
    """The user's checkout before and after the race."""

    before: HostSnapshot
    changed: bool
    after: HostSnapshot | None = None
    error: str | None = None


class Integration(JsonDocument):
    """Whether a validated commit can be merged into the user's checkout now."""

    status: Literal["clean", "conflict", "blocked"]
    host: HostSnapshot
    conflicts: list[str]
    candidate_commit: str | None = None
    reason: str | None = None
    merge_command: str | None = None
    prepare_command: str | None = None  # the part of `merge_command` before `git merge`


class Parent(JsonDocument):
    """The candidate from whose work a race started."""

    race: str
    key: str


class SpeculationResult(JsonDocument):
    """A race's current state. `review_tokens` counts reviewers, judges and callables."""

    id: str
    baseline: str
    status: RaceStatus
    candidates: list[Candidate]
    usage: Usage
    host: Host
    started_at: float
    winner: Candidate | None = None
    integration: Integration | None = None
    previous_attempts: list[Candidate] = []
    quota: Quota | None = None
    error: str | None = None
    baseline_check: BaselineCheck | None = None
    judgement: Judgement | None = None
    review_tokens: Tokens | None = None
    revision: str | None = None
    reason_code: ReasonCode | None = None  # the code of `error`
    win_reason: str | None = None  # why the winner won
    picked: bool = False  # the user chose the winner
    merged: bool = False  # the user has integrated the winner, by a merge, a squash or a rebase
    parent: Parent | None = None
