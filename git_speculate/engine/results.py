"""Builds a race's result and checks its winner against the user's checkout, without a sandbox."""

from git_speculate.race.result import Integration, SpeculationResult
from git_speculate.race.result_builder import build_race_result
from git_speculate.race.state import Race
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import strip_control_characters
lazy from git_speculate.repo.merge.integration import check_merge_readiness
lazy from git_speculate.repo.uncommitted_changes import CheckoutStatus, read_checkout_status


def is_race_running(repo: Repository, race: Race) -> bool:
    return not race.finished and LocalRace(repo, race.id).is_running()


def try_read_checkout(repo: Repository) -> tuple[CheckoutStatus | None, str | None]:
    """Return the checkout's status, or None and an error message."""
    try:
        return read_checkout_status(repo), None
    except SpeculateError as error:
        return None, strip_control_characters(str(error))


def build_checked_result(
    repo: Repository, race: Race, status: CheckoutStatus | None, *, is_merged: bool = False
) -> SpeculationResult:
    result = build_race_result(race, is_running=is_race_running(repo, race))
    if not (result.winner and race.finished):
        return result
    if status:
        result.integration = check_winner(repo, race, status)
    else:
        reason = f"the checkout cannot be read: {race.host.error}"
        result.integration = Integration(
            "blocked", race.host.before, [], result.winner.commit, reason
        )
    if is_merged:
        result.merged = True
        result.integration.merge_command = result.integration.prepare_command = None
    return result


def check_winner(repo: Repository, race: Race, status: CheckoutStatus) -> Integration:
    attempt = race.latest_attempts[str(race.winner)]
    is_local = LocalRace(repo, race.id).has_local_record
    return check_merge_readiness(
        repo, status, attempt.branch, attempt.commit, require_branch=is_local, race=race
    )
