"""`show`, `list` and `logs`: reading stored and running races, from any process."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from git_speculate.race.result import JsonDocument, RaceStatus, SpeculationResult, Usage
from git_speculate.race.result_builder import build_race_result, get_race_status, get_race_usage
from git_speculate.repo.merge.merged_races import find_merged_race_ids
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.races import (
    StoredRace,
    find_attempt,
    find_race,
    load_all_races,
    load_race_options,
)
from git_speculate.util.cancellation import wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import strip_control_characters
lazy from git_speculate.engine.results import (
    build_checked_result,
    is_race_running,
    try_read_checkout,
)
lazy from git_speculate.race.events import Event, RaceEvent, ResultEvent
lazy from git_speculate.repo.store.notes import publish_notes

logger = get_logger(__name__)

_POLL_INTERVAL_SECONDS = 0.1
_RACE_LOG_NAMES = ("setup", "baseline", "cross-tests", "judge")


class RaceSummary(JsonDocument):
    """One row of `list`."""

    id: str
    status: RaceStatus
    started_at: float
    title: str
    baseline: str
    keys: list[str]
    usage: Usage
    winner: str | None = None  # a key
    merged: bool = False


def load_race_result(repo: Repository, race_name: str | None) -> SpeculationResult:
    stored_race = find_race(repo, race_name)
    if not stored_race.race.finished and not is_race_running(repo, stored_race.race):
        stored_race = find_race(repo, stored_race.race.id)  # it may have finished since
    race = stored_race.race
    sync_race_notes(repo, stored_race)
    status = try_read_checkout(repo)[0] if race.winner and race.finished else None
    is_merged = bool(find_merged_race_ids(repo, [race]))
    result = build_checked_result(repo, race, status, is_merged=is_merged)
    result.revision = stored_race.revision
    return result


def sync_race_notes(repo: Repository, stored_race: StoredRace) -> None:
    """Write the notes of a finished `stored_race`. Notes are per clone: shared ones conflict."""
    local_race = LocalRace(repo, stored_race.race.id)
    if not stored_race.race.finished or local_race.has_published_notes(stored_race.revision):
        return
    try:
        publish_notes(ObjectStore(repo), stored_race.race, load_race_options(repo, stored_race))
        local_race.mark_notes_published(stored_race.revision)
    except (SpeculateError, OSError) as error:  # reading must work in a read-only repository
        logger.debug("cannot write the notes of race %s: %s", stored_race.race.id, error)


def list_race_summaries(
    repo: Repository, on_error: Callable[[SpeculateError], None] | None
) -> list[RaceSummary]:
    stored_races, errors = load_all_races(repo)
    if on_error:
        for error in errors:
            on_error(error)
    races = [stored.race for stored in stored_races]
    merged_ids = find_merged_race_ids(repo, races)
    return [
        RaceSummary(
            id=race.id,
            status=get_race_status(race, is_running=is_race_running(repo, race)),
            started_at=race.started_at,
            title=race.title,
            baseline=race.baseline,
            keys=list(race.agents),
            usage=get_race_usage(race),
            winner=race.winner,
            merged=race.id in merged_ids,
        )
        for race in races
    ]


def stream_race_events(repo: Repository, race_name: str | None) -> Iterator[Event]:
    """Yield the events of the race's current coordinator until it exits, and then the result."""
    race = find_race(repo, race_name).race
    if is_race_running(repo, race):
        local_race = LocalRace(repo, race.id)
        wait_until(lambda: local_race.events_path.exists() or not local_race.is_running())
        decoder = msgspec.json.Decoder(Event)
        for block in _tail_file(local_race.events_path, local_race.is_running):
            # The result is loaded below, since a coordinator that dies does not write one.
            events = decoder.decode_lines(block)
            yield from (event for event in events if not isinstance(event, ResultEvent))
    else:
        candidates = build_race_result(race, is_running=False).candidates
        yield RaceEvent(race.id, candidates, race.budget, race.tokens)
    yield ResultEvent(load_race_result(repo, race.id))


def stream_log(repo: Repository, race_name: str | None, key: str, *, follow: bool) -> Iterator[str]:
    """Yield the log of `key` in blocks. With `follow`, continue until its attempt has closed."""
    race = find_race(repo, race_name).race
    local_race = LocalRace(repo, race.id)
    is_race_log = key in _RACE_LOG_NAMES and key not in race.agents
    name = f"_{key}" if is_race_log else find_attempt(race, key).name
    path = local_race.get_log_path(name)

    def is_writer_active() -> bool:
        if not (follow and local_race.is_running()):
            return False
        return is_race_log or find_race(repo, race.id).race.get_attempt(name).phase != "closed"

    wait_until(lambda: path.exists() or not is_writer_active(), interval=_POLL_INTERVAL_SECONDS)
    if not path.exists():
        hint = "logs stay in the clone that ran the race, until `clean`"
        raise SpeculateError("not-found", f"{key} has no log here; {hint}")
    blocks = _tail_file(path, is_writer_active)
    return (strip_control_characters(block.decode(errors="replace")) for block in blocks)


def _tail_file(path: Path, is_writer_active: Callable[[], bool]) -> Iterator[bytes]:
    """Yield the file at `path` in blocks of whole lines, while `is_writer_active()`."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        partial_line = b""
        while True:
            is_active = is_writer_active()  # before reading, so that no final line is missed
            while block := file.read(1 << 20):
                lines, newline, partial_line = (partial_line + block).rpartition(b"\n")
                yield lines + newline
            if not is_active:
                return
            time.sleep(_POLL_INTERVAL_SECONDS)
