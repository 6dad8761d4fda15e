"""`check`: whether a winner can be merged now, and whether the merged tree passes validation."""

from git_speculate.engine.results import check_winner
from git_speculate.operations.inspect import sync_race_notes
from git_speculate.race.result import Integration
from git_speculate.race.state import Race
from git_speculate.repo.merge.integration import check_merge_readiness, compute_merged_tree
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import StoredRace, find_attempt_for_branch, find_race
from git_speculate.repo.uncommitted_changes import read_checkout_status
from git_speculate.util.errors import SpeculateError
lazy from git_speculate.execution.events import Events
lazy from git_speculate.execution.plan import Plan
lazy from git_speculate.execution.setup import open_trial
lazy from git_speculate.verdict.baseline import check_baseline


def check_mergeability(
    repo: Repository, race_name: str | None, branch: str | None, commit: str | None
) -> tuple[Integration, StoredRace | None]:
    """Check the winner of `race_name`, or `branch` at `commit`. Also return its race, if any."""
    if (commit and not branch) or (race_name and branch):
        raise SpeculateError("usage", "give either a race, or --branch with an optional --commit")
    if branch is not None:
        return _check_branch(repo, branch.removeprefix("refs/heads/"), commit)
    stored_race = find_race(repo, race_name)
    race = stored_race.race
    if not race.winner:
        message = f"race {race.id} has no winner to check; see `git speculate show {race.id}`"
        raise SpeculateError("not-found", message)
    sync_race_notes(repo, stored_race)
    return check_winner(repo, race, read_checkout_status(repo)), stored_race


def validate_merged_tree(
    repo: Repository, integration: Integration, race: Race, plan: Plan, events: Events
) -> Integration:
    """If `integration` is clean, run the setup and validation of `plan` on the merged tree."""
    if integration.status != "clean":
        return integration
    commit = str(integration.candidate_commit)
    store = ObjectStore(repo)
    tree = compute_merged_tree(repo, read_checkout_status(repo), commit, race)
    merge = store.write_commit(tree, [integration.host.head, commit], "Try the merge")
    try:
        with open_trial(store, plan, events, race.id, merge, has_user_baseline=False) as context:
            check = check_baseline(context)
        if check.status == "passes":
            return integration
        output = check.output
    except SpeculateError as error:
        if error.code != "setup":
            raise
        output = str(error)
    return Integration("blocked", integration.host, [], commit, f"on the merged tree, {output}")


def _check_branch(
    repo: Repository, branch: str, revision: str | None
) -> tuple[Integration, StoredRace | None]:
    status = read_checkout_status(repo)
    stored_race, attempt = find_attempt_for_branch(repo, branch)
    commit = None
    if revision:
        if not (commit := repo.resolve_commit(revision)):
            message = f"{revision!r} names no commit here; fetch it, or check the id"
            raise SpeculateError("not-found", message)
    elif attempt and attempt.is_mergeable:
        commit = attempt.commit
    elif stored_race:
        reason = f"{branch} never passed validation"
        return Integration("blocked", status.snapshot, [], reason=reason), stored_race
    return check_merge_readiness(repo, status, branch, commit), stored_race
