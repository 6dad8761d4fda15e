"""The user's uncommitted changes: their status, and the commits that race and merge them.

The changes become a commit on top of HEAD, the *snapshot*, which is on no branch of the user's. A
plain merge of the winner would apply those changes twice: from its history, and in the checkout. So
the branch first moves to a *bridge*: a commit that descends from the snapshot, and has the current
content of the snapshot's paths. The merge then adds only what the winner changed.
"""

import hashlib
import os
import stat
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from git_speculate.race.result import HostSnapshot
from git_speculate.repo.changes import diff_trees, write_tree_with_changes
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import is_under_any_prefix
from git_speculate.util.text import format_list, format_size

UNBORN_HEAD = "(initial)"  # the head of a branch that has no commit yet
_MAX_HASHED_FILE_BYTES = 8 << 20  # a larger file is identified by its size and mtime
_STATUS_OPTIONS = ("--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "-uall", "--no-renames")
_MAX_UNCOMMITTED_FILE_BYTES = 100 << 20
# The ids of the snapshots of one checkout. In other checkouts they are ordinary commits.
_SNAPSHOTS_FILE = "outpost-snapshots"


@dataclass
class CheckoutStatus:
    """The paths that differ from HEAD. One can be in several lists; ignored files are in none."""

    snapshot: HostSnapshot
    staged: list[str] = field(default_factory=list)
    unstaged: list[str] = field(default_factory=list)  # modified or untracked
    intent_to_add: list[str] = field(default_factory=list)  # by `git add -N`; also in `unstaged`
    deleted: list[str] = field(default_factory=list)  # in the index, but not in the work tree
    unmerged: list[str] = field(default_factory=list)  # with unresolved conflicts
    moved_submodules: list[str] = field(default_factory=list)  # at another commit than in the index

    @property
    def changed_paths(self) -> list[str]:
        """Every path with an uncommitted change."""
        in_work_tree = (*self.unstaged, *self.deleted, *self.moved_submodules)
        return sorted({*self.staged, *self.unmerged, *in_work_tree})


def read_checkout_status(repo: Repository) -> CheckoutStatus:
    headers = {}
    entries = []
    for record in repo.git.read_records("status", *_STATUS_OPTIONS):
        if record.startswith("# "):
            _, name, value = record.split(" ", 2)
            headers[name] = value
        else:
            entries.append(record)

    digest = hashlib.sha256()
    for entry in entries:
        digest.update(os.fsencode(entry) + _fingerprint_file(repo.root / _parse_entry_path(entry)))
    head = headers["branch.oid"]
    name = os.fsencode(headers["branch.head"]).decode(errors="replace")
    digest.update(f"{head} {name}".encode())

    branch = None if name == "(detached)" else name
    status = CheckoutStatus(HostSnapshot(head, branch, bool(entries), digest.hexdigest()))
    for entry in entries:
        _classify_entry(entry, status)
    return status


def list_uncommitted_paths(status: CheckoutStatus) -> list[str]:
    """Return the changed paths in `status`, except in a virtualenv that is not ignored."""
    suffix = "/pyvenv.cfg"
    virtualenvs = {path.removesuffix(suffix) for path in status.unstaged if path.endswith(suffix)}
    return [path for path in status.changed_paths if not is_under_any_prefix(path, virtualenvs)]


def create_snapshot_commit(repo: Repository, status: CheckoutStatus) -> str:
    """Return a commit of the checkout's files on top of HEAD, or HEAD if they do not differ.

    Ignored files and untracked repositories are excluded. No file, index or ref is modified, and
    the same changes always give the same commit.
    """
    if paths := format_list(status.unmerged):
        message = f"there are unresolved conflicts in {paths}; resolve them first"
        raise SpeculateError("repository", message)
    head = status.snapshot.head
    tree = _write_checkout_tree(repo, status, set(list_uncommitted_paths(status)))
    if tree == repo.resolve_tree(head):
        return head
    subject = "Add the uncommitted changes that a race started from"
    commit = _commit_tree(repo, tree, [head], subject)
    with (repo.git_dir / _SNAPSHOTS_FILE).open("a") as record:
        print(commit, file=record)
    return commit


def find_snapshot_commit(repo: Repository, commits: list[str]) -> str | None:
    """Return the first of `commits` that is a snapshot of this checkout."""
    record = repo.git_dir / _SNAPSHOTS_FILE
    snapshots = set(record.read_text().split()) if record.exists() else set()
    return next((commit for commit in commits if commit in snapshots), None)


def create_bridge_commit(
    repo: Repository, status: CheckoutStatus, snapshot_commit: str
) -> str | None:
    """Return the commit to merge a winner into, or None if no change of the snapshot remains."""
    head = status.snapshot.head
    start = repo.git.read_text("rev-parse", f"{snapshot_commit}^")
    snapshot_paths = diff_trees(repo, start, snapshot_commit).keys()
    current_tree = _write_checkout_tree(repo, status, snapshot_paths)
    if snapshot_paths.isdisjoint(diff_trees(repo, start, current_tree)):
        return None
    changes = diff_trees(repo, head, current_tree)
    changes = {path: change for path, change in changes.items() if path in snapshot_paths}
    tree = write_tree_with_changes(repo, head, changes)
    if head != start:
        parents, subject = [head, snapshot_commit], "Merge the changes that a race started from"
    elif tree != repo.resolve_tree(snapshot_commit):
        parents, subject = [snapshot_commit], "Add the edits that were made during a race"
    else:
        return snapshot_commit
    return _commit_tree(repo, tree, parents, subject)


def predict_status_at_bridge(
    repo: Repository, status: CheckoutStatus, snapshot_commit: str
) -> CheckoutStatus:
    """Return the changes that stay uncommitted once HEAD and the index are at the bridge."""
    start = repo.git.read_text("rev-parse", f"{snapshot_commit}^")
    snapshot_paths = diff_trees(repo, start, snapshot_commit)
    edited = dict.fromkeys(status.staged + status.unstaged)
    unstaged = [path for path in edited if path not in snapshot_paths]
    return CheckoutStatus(status.snapshot, unstaged=unstaged)


def _parse_entry_path(entry: str) -> str:
    fields_before_path = {"1": 8, "u": 10, "?": 1}[entry[0]]
    return entry.split(" ", fields_before_path)[-1].rstrip("/")


def _classify_entry(entry: str, status: CheckoutStatus) -> None:
    """Add an `entry` of `git status --porcelain=v2` to the matching lists of `status`."""
    path = _parse_entry_path(entry)
    if entry.startswith("?"):
        status.unstaged.append(path)
        return
    if entry.startswith("u"):
        status.unmerged.append(path)
        return
    _, codes, submodule, _ = entry.split(" ", 3)
    index_code, work_tree_code = codes[0], codes[1]
    if index_code != ".":
        status.staged.append(path)
    if work_tree_code == "A":
        status.intent_to_add.append(path)
    if work_tree_code == "D":
        status.deleted.append(path)
    elif submodule.startswith("SC"):
        status.moved_submodules.append(path)
    elif work_tree_code != "." and not submodule.startswith("S"):
        status.unstaged.append(path)


def _fingerprint_file(path: Path) -> bytes:
    """Return bytes that change whenever the file at `path` does."""
    try:
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(bytes(path))
        if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_HASHED_FILE_BYTES:
            return hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return b""
    return f"{status.st_size} {status.st_mtime_ns}".encode()


def _write_checkout_tree(repo: Repository, status: CheckoutStatus, paths: Collection[str]) -> str:
    """Write the index as a tree, with `paths` as in the work tree. The user's filters run."""
    removed_paths = [path for path in status.deleted if path in paths]
    added_paths = [path for path in status.moved_submodules if path in paths]
    for path in status.unstaged:
        file = repo.root / path
        if path not in paths or file.is_dir(follow_symlinks=False):  # a nested repository
            continue
        if file.lstat().st_size > _MAX_UNCOMMITTED_FILE_BYTES:
            cause = f"{file} is uncommitted and over {format_size(_MAX_UNCOMMITTED_FILE_BYTES)}"
            raise SpeculateError("repository", f"{cause}; commit or ignore it")
        added_paths.append(path)
    index = repo.git_dir / "index"
    git = repo.git.with_config("core.splitIndex=false", "core.fsync=loose-object")
    with git.use_temporary_index(index if index.exists() else None) as git:
        git.run_on_paths("update-index", "--force-remove", paths=removed_paths)
        git.run_on_paths("update-index", "--add", "--replace", paths=added_paths)
        return git.read_text("write-tree")


def _commit_tree(repo: Repository, tree: str, parents: list[str], subject: str) -> str:
    """Commit `tree` with the date of the newest of `parents`, so that the id is reproducible."""
    name, email = repo.committer_name_and_email
    date = repo.git.read_text("rev-list", "--no-commit-header", "--format=%cI", "-1", *parents)
    git = repo.git.with_config("core.fsync=loose-object")
    git = git.with_env(GIT_AUTHOR_NAME=name, GIT_AUTHOR_EMAIL=email, GIT_AUTHOR_DATE=date)
    git = git.with_env(GIT_COMMITTER_NAME=name, GIT_COMMITTER_EMAIL=email, GIT_COMMITTER_DATE=date)
    return git.read_text("commit-tree", tree, "-m", subject, *(f"-p{parent}" for parent in parents))
