"""Candidates' branches."""

from git_speculate.race.state import BRANCH_PREFIX, Attempt, Race
from git_speculate.repo.git import Git
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.store.migrations import format_legacy_rename_ref
from git_speculate.repo.store.races import format_attempt_ref
from git_speculate.util.errors import SpeculateError


def check_branch_names_available(object_store: ObjectStore, race_id: str | None) -> None:
    """Raise if an existing branch would prevent creating the branches of `race_id`."""
    if race_id and object_store.repo.list_refs(f"refs/heads/{BRANCH_PREFIX}{race_id}"):
        message = f"there are branches under {BRANCH_PREFIX}{race_id} already; use another --id"
        raise SpeculateError("usage", message)
    for branch in ("outpost", BRANCH_PREFIX.rstrip("/")):
        if object_store.read_ref(f"refs/heads/{branch}"):
            cause = f"the branch {branch} prevents creating {BRANCH_PREFIX}*"
            hint = f"rename it with `git branch -m {branch} NEW-NAME`"
            raise SpeculateError("repository", f"{cause}; {hint}")


def create_attempt_branch(object_store: ObjectStore, race: Race, attempt: Attempt) -> None:
    if attempt.number > 1:
        rename_first_attempt_branch(object_store, race, attempt.key)
    ref = f"refs/heads/{attempt.branch}"
    if not object_store.compare_and_swap_ref(ref, None, race.baseline, "start from the baseline"):
        message = f"the branch {attempt.branch} already exists; use another --id"
        raise SpeculateError("repository", message)


def advance_attempt_branch(
    object_store: ObjectStore, race: Race, attempt: Attempt, commit: str
) -> None:
    """Move the branch of `attempt` to `commit`, unless the user has moved it."""
    ref = f"refs/heads/{attempt.branch}"
    tip = object_store.read_ref(ref)
    if tip != commit and tip in (None, race.baseline, attempt.commit):
        object_store.compare_and_swap_ref(ref, tip, commit, "import the candidate's commits")


def rename_first_attempt_branch(object_store: ObjectStore, race: Race, key: str) -> None:
    """Rename the branch `key` to `key`/1, so that `key`/2 can be created.

    Git cannot hold both names at once, so a temporary ref holds the tip. After a crash at any
    step, another call completes the rename.
    """
    attempt = race.get_attempt(f"{key}.1")
    old_ref, new_ref = f"refs/heads/{race.get_branch_name(key)}", f"refs/heads/{attempt.branch}"
    temporary_ref = format_attempt_ref(race.id, attempt, "moving", is_local=True)
    if tip := object_store.read_ref(old_ref):
        object_store.set_ref(temporary_ref, tip, "rename")
        object_store.compare_and_swap_ref(old_ref, tip, None, "rename")
    if not object_store.read_ref(temporary_ref):
        temporary_ref = format_legacy_rename_ref(race, attempt)
    if tip := object_store.read_ref(temporary_ref):
        object_store.compare_and_swap_ref(new_ref, None, tip, "rename for a replay")
        repo = object_store.repo
        for path, ref in repo.list_worktrees().items():
            if ref == old_ref and (path / ".git").exists():
                Git(path).without_hooks(repo.config).run("symbolic-ref", "HEAD", new_ref)
        object_store.compare_and_swap_ref(temporary_ref, tip, None, "rename")
