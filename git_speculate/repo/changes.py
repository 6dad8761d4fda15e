"""Differences between commits, and trees that are built from them without a checkout."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import batched
from typing import NamedTuple
lazy import tempfile

from git_speculate.race.result import Changes, Commit
from git_speculate.race.state import CommittedWork
from git_speculate.race.test_files import (
    PathClassifier,
    can_contain_test_sections,
    replace_test_sections,
)
from git_speculate.repo.git import encode_lines, encode_nul_terminated
from git_speculate.repo.objects import read_blobs
from git_speculate.repo.repository import Repository
from git_speculate.util.text import truncate_line

GITLINK_MODE = "160000"
ABSENT_MODE = "000000"
_MAX_LISTED_COUNT = 200
_BYTES_PER_BINARY_LINE = 80
_CLEAN_FILTER_KEY_PATTERN = re.compile(r"filter\.(.+)\.(clean|process)")
# A clone that is still locked has no config for these filters, but plain text is as wrong there.
_ENCRYPTION_FILTER_PATTERN = re.compile(r"filter=([\w.-]*(?:crypt|sops)[\w.-]*)")


class PathChange(NamedTuple):
    """One path's entries in two trees. The mode is ABSENT_MODE in a tree that lacks the path."""

    old_mode: str
    new_mode: str
    old_oid: str
    new_oid: str

    def get_inverse(self) -> PathChange:
        return PathChange(self.new_mode, self.old_mode, self.new_oid, self.old_oid)


class LineCount(NamedTuple):
    """The size of one file's change."""

    added: int
    deleted: int
    is_binary: bool = False


def has_object(repo: Repository, oid: str) -> bool:
    return repo.git.try_read_text("cat-file", "-e", oid) is not None


@lru_cache(maxsize=256)
def diff_trees(repo: Repository, old_oid: str, new_oid: str) -> dict[str, PathChange]:
    """Return the changes from `old_oid` to `new_oid`. A rename is a deletion and an addition."""
    if old_oid == new_oid:
        return {}
    options = ("-r", "-z", "--ignore-submodules=none")
    records = repo.git.read_records("diff-tree", *options, old_oid, new_oid)
    entries = batched(records, 2, strict=True)
    return {path: PathChange(*entry.removeprefix(":").split()[:4]) for entry, path in entries}


def describe_commit_range(repo: Repository, baseline: str, tip: str) -> CommittedWork:
    options = ("--no-commit-header", "--format=%H %s", "--reverse", f"-n{_MAX_LISTED_COUNT}")
    lines = repo.git.read_lines("rev-list", *options, tip, f"^{baseline}")
    entries = (line.partition(" ") for line in lines)
    commits = tuple(Commit(oid, truncate_line(subject)) for oid, _, subject in entries if oid)
    path_changes = diff_trees(repo, baseline, tip)
    line_counts = count_changed_lines(repo, baseline, tip).values()
    changes = Changes(
        files=len(path_changes),
        added=sum(count.added for count in line_counts),
        deleted=sum(count.deleted for count in line_counts),
        tests=list_changed_test_files(repo, path_changes, PathClassifier()),
    )
    return CommittedWork(tip, commits, changes)


@lru_cache(maxsize=256)
def count_changed_lines(repo: Repository, old_oid: str, new_oid: str) -> dict[str, LineCount]:
    path_changes = diff_trees(repo, old_oid, new_oid)
    counts = {}
    binary_paths = []
    for record in repo.git.read_records("diff-tree", "-r", "-z", "--numstat", old_oid, new_oid):
        added, deleted, path = record.split("\t", 2)
        if added != "-":
            counts[path] = LineCount(int(added), int(deleted))
        elif path_changes[path].new_mode == ABSENT_MODE:
            counts[path] = LineCount(0, 1, is_binary=True)
        else:
            binary_paths.append(path)
    if binary_paths:  # these have no lines, but must not count as the smallest diff
        oids = encode_lines(path_changes[path].new_oid for path in binary_paths)
        sizes = repo.git.read_lines("cat-file", "--batch-check=%(objectsize)", stdin=oids)
        for path, size in zip(binary_paths, sizes, strict=True):
            counts[path] = LineCount(1 + int(size) // _BYTES_PER_BINARY_LINE, 0, is_binary=True)
    return counts


def list_changed_test_files(
    repo: Repository, path_changes: dict[str, PathChange], path_kinds: PathClassifier
) -> list[str]:
    """Return the existing tests in `path_changes`, and the files that configure how tests run."""
    existing = {
        path: change for path, change in path_changes.items() if change.old_mode != ABSENT_MODE
    }
    test_paths = set(find_changed_test_sections(repo, filter_mixed_files(existing, path_kinds)))
    for path in path_changes:
        kind = path_kinds.classify_path(path)
        if kind in ("settings", "build") or (kind == "test" and path in existing):
            test_paths.add(path)
    return [truncate_line(path) for path in path_changes if path in test_paths][:_MAX_LISTED_COUNT]


def filter_mixed_files(
    path_changes: dict[str, PathChange], path_kinds: PathClassifier
) -> dict[str, PathChange]:
    """Return the `path_changes` to source files that may also contain tests or test settings."""
    return {
        path: change
        for path, change in path_changes.items()
        if can_contain_test_sections(path)
        and GITLINK_MODE not in change
        and path_kinds.classify_path(path) == "code"
    }


def find_changed_test_sections(
    repo: Repository, mixed_changes: dict[str, PathChange], *, include_build: bool = False
) -> list[str]:
    """Return the paths in `mixed_changes` whose tests or test settings changed."""
    old = read_blobs(repo, [change.old_oid for change in mixed_changes.values()])
    new = read_blobs(repo, [change.new_oid for change in mixed_changes.values()])
    return [
        path
        for path, before, after in zip(mixed_changes, old, new, strict=True)
        if replace_test_sections(path, after, before, include_build_keys=include_build) != after
    ]


def format_truncated_patch(repo: Repository, baseline: str, tip: str, max_bytes: int) -> str:
    diff = repo.git.run("diff-tree", "-r", "-p", "-M", "--stat", baseline, tip).stdout
    text = diff[:max_bytes].decode(errors="replace").replace("\0", "")
    if len(diff) > max_bytes:
        text += f"\n[{len(diff) - max_bytes:,} more bytes were cut]\n"
    return text


def has_added_secret(repo: Repository, baseline: str, tip: str, secrets: list[str]) -> bool:
    """Return whether a message or an added line in `baseline..tip` contains one of `secrets`."""
    if not secrets:
        return False
    # Searched here, since `git log -S` would put the secret in an argument list.
    pattern = re.compile(b"|".join(re.escape(os.fsencode(secret)) for secret in secrets))
    commits = repo.git.run("rev-list", tip, f"^{baseline}").stdout
    with tempfile.TemporaryFile() as log:
        options = ("--stdin", "--always", "-m", "-v", "-U0", "--text")
        repo.git.run("diff-tree", *options, stdin=commits, stdout=log)
        log.seek(0)
        return any(pattern.search(line) for line in log if not line.startswith((b"-", b"@")))


def write_tree_with_changes(
    repo: Repository, commit: str, path_changes: Mapping[str, PathChange]
) -> str:
    """Write the tree of `commit` with `path_changes` applied, and return its id."""
    if not path_changes:
        return repo.resolve_tree(commit)
    # To update-index, mode 0 is a deletion. An entry replaces a conflicting file or directory.
    entries = (f"{edit.new_mode} {edit.new_oid}\t{path}" for path, edit in path_changes.items())
    with repo.create_hardened_git(repo.root).use_temporary_index() as git:
        git.run("read-tree", commit)
        git.run("update-index", "-z", "--index-info", stdin=encode_nul_terminated(entries))
        return git.read_text("write-tree")


def find_paths_with_clean_filter(repo: Repository, baseline: str, commit: str) -> list[str]:
    """Return the paths written in `baseline..commit` that need a filter, such as git-crypt's.

    Only the LFS filter runs on a candidate's files, so its commits hold such a path unconverted.
    Every commit counts, since a merge brings in the history too.
    """
    keys = (key for key, command in repo.config.items() if command)
    filter_names = {match[1] for match in map(_CLEAN_FILTER_KEY_PATTERN.fullmatch, keys) if match}
    if (attributes := repo.root / ".gitattributes").is_file():
        text = attributes.read_text(errors="replace")
        filter_names.update(_ENCRYPTION_FILTER_PATTERN.findall(text))
    filter_names.discard("lfs")
    if not filter_names:
        return []
    commits = repo.git.run("rev-list", commit, f"^{baseline}").stdout
    options = ("--stdin", "--no-commit-id", "--root", "-m", "-r", "-z", "--name-only")
    paths = set(repo.git.read_records("diff-tree", *options, "--diff-filter=d", stdin=commits))
    # The baseline's attributes apply even if the candidate has changed them.
    filters = _read_filter_attributes(repo, baseline, paths)
    if any(path.endswith(".gitattributes") for path in paths):
        filters += _read_filter_attributes(repo, commit, paths)
    return sorted({path for path, name in filters if name in filter_names})


def _read_filter_attributes(
    repo: Repository, commit: str, paths: set[str]
) -> list[tuple[str, str]]:
    # `check-attr --source` would need no index, but requires git 2.40.
    with repo.create_hardened_git(repo.root).use_temporary_index() as git:
        git.run("read-tree", commit)
        stdin = encode_nul_terminated(paths)
        records = git.read_records("check-attr", "--cached", "-z", "--stdin", "filter", stdin=stdin)
    return [(path, name) for path, _, name in batched(records, 3, strict=True)]
