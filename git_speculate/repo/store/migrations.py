"""Support for what 0.1.0 left in a repository. `race.serialization` upgrades its state files."""

from pathlib import Path

from git_speculate.race.state import BRANCH_PREFIX, Attempt, Race
from git_speculate.repo.objects import ObjectStore, read_blobs
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import format_attempt_ref
from git_speculate.util.files import resolve_git_dir

_LEGACY_DIRECTORY = ".outpost/"  # in the checkout, where 0.1.0 kept worktrees


def is_legacy_worktree_path(path: str) -> bool:
    return path.startswith(_LEGACY_DIRECTORY)


def find_legacy_worktrees(repo: Repository, race_id: str, recorded_checkout: str) -> Path | None:
    """Return the race's worktrees directory, even if `recorded_checkout` was moved or copied."""
    for checkout in (Path(recorded_checkout), repo.root, repo.common_dir.parent):
        directory = checkout / _LEGACY_DIRECTORY / "workspaces" / race_id
        git_dir = resolve_git_dir(checkout)
        if directory.is_dir() and git_dir and repo.common_dir in (git_dir, git_dir.parent.parent):
            return directory
    return None


def format_legacy_rename_ref(race: Race, attempt: Attempt) -> str:
    """Return the ref, a shared one, that held the tip while 0.1.0 renamed `attempt`'s branch."""
    return format_attempt_ref(race.id, attempt, "moving")


def may_have_leaked_secrets(repo: Repository, race: Race, agent: str | None) -> bool:
    """Return whether 0.1.0 may have run `race` and given secrets to the sandbox of `agent`.

    It gave agents their credentials, and kept no list of the files that it lent.
    """
    is_legacy = not race.uses_evidence  # false in every race of 0.1.0
    return is_legacy and (bool(agent) or (repo.root / ".worktreeinclude").exists())


def repair_non_commit_branches(object_store: ObjectStore, race: Race) -> None:
    """Repair the branches of `race` that point to a blob, a tree or a tag, and so fail `git fsck`.

    0.1.0 set a branch to whatever a sandbox's HEAD named, and could use that as a commit's parent.
    """
    repo = object_store.repo
    attempts = {f"refs/heads/{attempt.branch}": attempt for attempt in race.attempts}
    query = ("for-each-ref", "--format=%(objecttype) %(objectname) %(refname)")
    for line in repo.git.read_lines(*query, f"refs/heads/{BRANCH_PREFIX}{race.id}/"):
        object_type, oid, ref = line.split(" ")
        if object_type != "commit" and ref in attempts:
            commit = (object_type == "tag" and repo.resolve_commit(oid)) or race.baseline
            _repair_uncommitted_ref(object_store, race, attempts[ref], oid, commit)
            _delete_invalid_commits(repo, oid)
            # Two steps, so that the reflog is deleted too.
            object_store.compare_and_swap_ref(ref, oid, None, "repair")
            object_store.compare_and_swap_ref(ref, None, commit, "repair")


def _repair_uncommitted_ref(
    store: ObjectStore, race: Race, attempt: Attempt, invalid_parent: str, parent: str
) -> None:
    ref = format_attempt_ref(race.id, attempt, "uncommitted")
    if not (oid := store.read_ref(ref)):
        return
    tree_line, parent_line, *_ = store.repo.git.read_lines("cat-file", "commit", oid)
    if parent_line == f"parent {invalid_parent}":
        message = f"Uncommitted changes of {attempt.key}"
        store.set_ref(ref, store.write_commit(tree_line.removeprefix("tree "), [parent], message))


def _delete_invalid_commits(repo: Repository, invalid_parent: str) -> None:
    """Delete the children of `invalid_parent` that no ref points to. Each retry left one."""
    # Git cannot pack such a commit, so it is loose.
    files = {path.parent.name + path.name: path for path in repo.common_dir.glob("objects/??/*")}
    types = repo.git.read_object_types(files.keys() - repo.list_refs().values())
    commits = [oid for oid, object_type in types.items() if object_type == "commit"]
    for oid, content in zip(commits, read_blobs(repo, commits), strict=True):
        if content.split(b"\n")[1:2] == [f"parent {invalid_parent}".encode()]:
            files[oid].unlink(missing_ok=True)
