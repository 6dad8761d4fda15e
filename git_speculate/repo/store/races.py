"""Lookup and validation of stored races. The merge guard uses this, so it needs no dulwich."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from git_speculate.config.options import NAME_PATTERN, Options
from git_speculate.config.validation import check_option_values
from git_speculate.race.serialization import NewerFormatError, decode_options, decode_race
from git_speculate.race.state import BRANCH_PREFIX, Attempt, Race
from git_speculate.repo.git import GitError
from git_speculate.repo.objects import read_blobs
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import format_list, truncate_line

RACE_REF_PREFIX = "refs/outpost/races/"
ATTEMPT_REF_PREFIX = "refs/outpost/attempts/"
# For work that may hold a secret. The refspec that shares races leaves it out.
LOCAL_ATTEMPT_REF_PREFIX = "refs/outpost-local/attempts/"
RACE_STATE_FILE = "state.json"
RACE_OPTIONS_FILE = "options.json"
FETCH_RACES_COMMAND = "git fetch origin 'refs/outpost/*:refs/outpost/*'"

_OID_PATTERN = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class StoredRace(NamedTuple):
    """A race, and the commit from which it was read."""

    race: Race
    revision: str


def format_attempt_ref(race_id: str, attempt: Attempt, name: str, *, is_local: bool = False) -> str:
    prefix = LOCAL_ATTEMPT_REF_PREFIX if is_local else ATTEMPT_REF_PREFIX
    return f"{prefix}{race_id}/{attempt.key}/{attempt.number}/{name}"


def list_race_ref_prefixes(race_id: str) -> tuple[str, ...]:
    """Return the refs and ref prefixes that only the coordinator of `race_id` writes."""
    branch_prefix = f"refs/heads/{BRANCH_PREFIX}"
    prefixes = (RACE_REF_PREFIX, ATTEMPT_REF_PREFIX, LOCAL_ATTEMPT_REF_PREFIX, branch_prefix)
    return tuple(prefix + race_id for prefix in prefixes)


def load_race(repo: Repository, race_id: str) -> StoredRace | None:
    ref = RACE_REF_PREFIX + race_id
    revision = repo.git.try_read_text("rev-parse", "--quiet", "--verify", ref)
    if revision is None:
        if (repo.common_dir / ref).is_file():
            raise _create_corrupt_state_error(race_id, "its ref holds no commit id")
        return None
    state = _read_race_file(repo, race_id, f"{revision}:{RACE_STATE_FILE}")
    return StoredRace(_decode_race(race_id, state), revision)


def read_options_file(repo: Repository, stored_race: StoredRace) -> bytes:
    return _read_race_file(repo, stored_race.race.id, f"{stored_race.revision}:{RACE_OPTIONS_FILE}")


def load_race_options(repo: Repository, stored_race: StoredRace) -> Options:
    race = stored_race.race
    options = _decode_file(race.id, decode_options, read_options_file(repo, stored_race))
    try:
        check_option_values(options)
    except ValueError as error:
        raise _create_corrupt_state_error(race.id, str(error)) from None
    if [candidate.key for candidate in options.candidates] != list(race.agents):
        raise _create_corrupt_state_error(race.id, "its options name other candidates")
    return options


def load_all_races(repo: Repository) -> tuple[list[StoredRace], list[SpeculateError]]:
    """Return the readable races, newest first, and an error for each of the others."""
    return _load_races(repo, repo.list_refs(RACE_REF_PREFIX))


def find_race(repo: Repository, name: str | None) -> StoredRace:
    """Return the race whose id or unique id prefix is `name`, or the latest if `name` is None."""
    if name and NAME_PATTERN.fullmatch(name) and (stored_race := load_race(repo, name)):
        return stored_race
    tips = _find_refs_by_id_prefix(repo, name) if name else _find_newest_refs(repo)
    races, errors = _load_races(repo, tips)
    if races:
        return races[0]
    if errors:
        raise errors[0]
    if name:
        raise SpeculateError("not-found", f"there is no race {name!r}; see `git speculate list`")
    message = "there are no races here yet; run one with `git speculate start`"
    raise SpeculateError("not-found", message)


def find_attempt(race: Race, name: str) -> Attempt:
    """Return the attempt that `name` selects: KEY for a candidate's latest, or KEY/N."""
    key, _, number = name.partition("/")
    if key not in race.agents:
        keys = format_list(race.agents, 10)
        raise SpeculateError("not-found", f"race {race.id} has no candidate {key!r}; it has {keys}")
    for attempt in reversed(race.attempts):
        if attempt.key == key and number in ("", str(attempt.number)):
            return attempt
    message = f"{name} has not run in race {race.id}; see `git speculate show {race.id}`"
    raise SpeculateError("not-found", message)


def find_attempt_for_branch(
    repo: Repository, branch: str
) -> tuple[StoredRace | None, Attempt | None]:
    """Return the race and the attempt of a local or remote-tracking `branch`."""
    race_id, _, suffix = branch.partition(BRANCH_PREFIX)[2].partition("/")
    key, _, suffix = suffix.partition("/")
    number = suffix.partition("/")[0] or "1"
    stored_race = load_race(repo, race_id) if NAME_PATTERN.fullmatch(race_id) else None
    if stored_race is None:
        return None, None
    attempts = {attempt.name: attempt for attempt in stored_race.race.attempts}
    return stored_race, attempts.get(f"{key}.{number}")


def _find_refs_by_id_prefix(repo: Repository, prefix: str) -> dict[str, str]:
    refs = repo.list_refs(RACE_REF_PREFIX)
    tips = {ref: tip for ref, tip in refs.items() if ref.startswith(RACE_REF_PREFIX + prefix)}
    if len(tips) > 1:
        ids = format_list(ref.removeprefix(RACE_REF_PREFIX) for ref in tips)
        raise SpeculateError("not-found", f"{prefix!r} could be {ids}; give more of the id")
    return tips


def _find_newest_refs(repo: Repository) -> dict[str, str]:
    """Return the races that started in the latest second, by their commits' author dates."""
    format_option = "--format=%(authordate:unix) %(refname) %(objectname)"
    tips_by_date: dict[int, dict[str, str]] = {}
    for line in repo.git.read_text("for-each-ref", format_option, RACE_REF_PREFIX).splitlines():
        date, ref, tip = line.split(" ")
        tips_by_date.setdefault(int(date or 0), {})[ref] = tip
    return tips_by_date[max(tips_by_date)] if tips_by_date else {}


def _load_races(
    repo: Repository, tips: dict[str, str]
) -> tuple[list[StoredRace], list[SpeculateError]]:
    names = {tip: f"{tip}:{RACE_STATE_FILE}" for tip in tips.values()}
    states = {}
    with suppress(GitError):  # one corrupt object aborts the batch, so each race is read alone
        states = dict(zip(names, read_blobs(repo, list(names.values())), strict=True))
    races, errors = [], []
    for ref, tip in tips.items():
        race_id = ref.removeprefix(RACE_REF_PREFIX)
        try:
            state = states[tip] if states else _read_race_file(repo, race_id, names[tip])
            races.append(StoredRace(_decode_race(race_id, state), tip))
        except SpeculateError as error:
            errors.append(error)
    return sorted(races, key=lambda stored_race: -stored_race.race.started_at), errors


def _read_race_file(repo: Repository, race_id: str, object_name: str) -> bytes:
    try:
        return read_blobs(repo, [object_name])[0]
    except GitError as error:
        raise _create_corrupt_state_error(race_id, truncate_line(str(error), 500)) from None


def _decode_race(race_id: str, data: bytes) -> Race:
    try:
        race = _decode_file(race_id, decode_race, data)
    except NewerFormatError as error:
        message = f"race {race_id} has the newer format {error}; upgrade git-speculate"
        raise SpeculateError("state", message) from None
    if race.id != race_id or not _is_valid_race(race):
        raise _create_corrupt_state_error(race_id, "it has an invalid id, key, branch or commit")
    return race


def _is_valid_race(race: Race) -> bool:
    """Check the fields of an untrusted, fetched `race` that become paths, refs or arguments."""
    commits = [race.baseline]
    if race.parent:
        commits += [race.parent.root, race.parent.unchecked_since]
    for attempt in race.attempts:
        key = attempt.key
        branches = (race.get_branch_name(key), race.get_branch_name(key, attempt.number))
        if key not in race.agents or not attempt.turns or attempt.branch not in branches:
            return False
        commits += [turn.commit for turn in attempt.turns if turn.commit]
        commits += attempt.stash or ()
        if attempt.uncommitted:
            commits.append(attempt.uncommitted.commit)
    for code, results in race.cross_tests.items():
        commits += [code, *results]
    if race.winner is not None and race.winner not in race.latest_attempts:
        return False
    names = [race.id, *race.agents]
    return all(map(NAME_PATTERN.fullmatch, names)) and all(map(_OID_PATTERN.fullmatch, commits))


def _decode_file[T](race_id: str, decoder: Callable[[bytes], T], data: bytes) -> T:
    if not data:
        raise _create_corrupt_state_error(race_id, "a file is missing")
    try:
        return decoder(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _create_corrupt_state_error(race_id, str(error)) from None


def _create_corrupt_state_error(race_id: str, cause: str) -> SpeculateError:
    ref = RACE_REF_PREFIX + race_id
    return SpeculateError(
        "state",
        f"the state of race {race_id} is damaged ({cause}). Its branches and worktrees are "
        f"untouched; fetch it again, or if it has an earlier revision, step back to that with "
        f"`git update-ref {ref} {ref}~`",
    )
