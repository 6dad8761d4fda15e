"""The ignored files of the user's checkout that a candidate needs."""

import os
from collections.abc import Iterable
from pathlib import Path

from git_speculate.repo.git import Git, encode_nul_terminated
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.migrations import is_legacy_worktree_path
from git_speculate.repo.trust import WORKTREE_INCLUDE_FILE, is_include_file_trusted


def list_included_files(repo: Repository) -> list[str]:
    """Return the ignored files that .worktreeinclude lists. External directory links expand."""
    if not is_include_file_trusted(repo):
        return []
    option = f"--exclude-from={repo.root / WORKTREE_INCLUDE_FILE}"
    matches = repo.git.read_records("ls-files", "-z", "--others", "--ignored", option)
    # A path that ends in a slash is a nested repository.
    matches = [path for path in matches if path[-1] != "/" and not is_legacy_worktree_path(path)]
    paths = []
    for path in filter_ignored_paths(repo.git, matches):
        if is_resolved_outside_checkout(repo, path) and (repo.root / path).is_dir():
            tree = os.walk(repo.root / path)
            files = (Path(parent, name) for parent, _, names in tree for name in names)
            paths += sorted(str(file.relative_to(repo.root)) for file in files if file.is_file())
        else:
            paths.append(path)
    return paths


def is_resolved_outside_checkout(repo: Repository, path: str) -> bool:
    """Return whether `path` resolves, through a symlink, to an existing path outside `repo`."""
    real_path = Path(os.path.realpath(repo.root / path))
    return not real_path.is_relative_to(repo.root) and real_path.exists()


def find_manifest_directories(
    repo: Repository, manifest_names: Iterable[str]
) -> dict[str, set[str]]:
    """Return each directory that tracks any of `manifest_names`, with the names that it has."""
    directories: dict[str, set[str]] = {}
    pathspecs = (f":(glob)**/{name}" for name in manifest_names)
    for path in repo.git.read_records("ls-files", "-z", *pathspecs):
        directory, _, name = path.rpartition("/")
        directories.setdefault(directory, set()).add(name)
    return directories


def list_ignored_paths(git: Git) -> list[str]:
    """Return the ignored files, and the wholly ignored directories with a trailing slash."""
    options = ("--others", "--ignored", "--exclude-standard", "--directory")
    return git.read_records("ls-files", "-z", *options, "--no-empty-directory")


def filter_ignored_paths(git: Git, paths: list[str]) -> list[str]:
    """Return those of `paths` that git ignores."""
    if not paths:
        return []
    # Without ./ a leading colon would be parsed as pathspec magic.
    stdin = encode_nul_terminated(f"./{path}" for path in paths)
    output = git.read_records("check-ignore", "-z", "--stdin", stdin=stdin, allowed_statuses=(0, 1))
    return [path.removeprefix("./") for path in output]
