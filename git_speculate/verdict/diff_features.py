"""Extracts the features of a commit's diff, without its tests, that the ranking compares."""

import difflib
from collections.abc import Iterator
from itertools import islice

from git_speculate.race.agreement import DiffFeatures, DiffLine, extract_diff_features
from git_speculate.race.test_files import PathClassifier, strip_inline_tests
from git_speculate.repo.changes import (
    ABSENT_MODE,
    GITLINK_MODE,
    PathChange,
    count_changed_lines,
    diff_trees,
    filter_mixed_files,
    find_changed_test_sections,
)
from git_speculate.repo.objects import read_blobs
from git_speculate.repo.repository import Repository

_MAX_COMPARED_LINE_COUNT = 50_000  # past this, lines count towards the size and are not compared


def extract_commit_diff_features(
    repo: Repository, path_kinds: PathClassifier, baseline: str, commit: str
) -> DiffFeatures:
    changed = {
        path: change
        for path, change in diff_trees(repo, baseline, commit).items()
        if path_kinds.classify_path(path) not in ("test", "settings")
    }
    sizes = count_changed_lines(repo, baseline, commit)
    lines: list[DiffLine] = []
    uncompared_count = 0
    for path in find_changed_test_sections(repo, filter_mixed_files(changed, path_kinds)):
        if path.endswith(".rs"):
            lines += _iter_non_test_diff_lines(repo, path, changed.pop(path))
    compared = {}
    remaining_count = _MAX_COMPARED_LINE_COUNT
    for path in changed:
        size = sizes[path]
        if size.is_binary or size.added + size.deleted > remaining_count:
            uncompared_count += size.added + size.deleted - 1
            # The blob id still matches a rival's identical file.
            lines.append(DiffLine(path, True, changed[path].new_oid))
        else:
            compared[path] = changed[path]
            remaining_count -= size.added + size.deleted
    lines += _iter_diff_lines(repo, compared)
    return extract_diff_features(lines, uncompared_count)


def _iter_diff_lines(repo: Repository, path_changes: dict[str, PathChange]) -> Iterator[DiffLine]:
    """Yield the changed lines, from one diff of two flat trees that name files by index."""
    if not path_changes:
        return
    names = list(path_changes)
    old = _write_flat_tree(repo, [change.get_inverse() for change in path_changes.values()])
    new = _write_flat_tree(repo, list(path_changes.values()))
    diff = repo.git.run("diff-tree", "-p", "-U0", "--text", "--no-prefix", old, new).stdout
    path = ""
    is_in_hunk = False
    for line in diff.decode(errors="replace").split("\n"):
        if line.startswith("diff --git "):
            path = names[int(line.rpartition(" ")[2])]
            is_in_hunk = False
        elif line.startswith("@@"):
            is_in_hunk = True
        elif is_in_hunk and line.startswith(("+", "-")):
            yield DiffLine(path, line[0] == "+", line[1:])


def _write_flat_tree(repo: Repository, entries: list[PathChange]) -> str:
    listing = "".join(
        f"100644 blob {entry.new_oid}\t{number}\n"
        for number, entry in enumerate(entries)
        if entry.new_mode not in (ABSENT_MODE, GITLINK_MODE)
    )
    return repo.git.read_text("mktree", stdin=listing.encode())


def _iter_non_test_diff_lines(
    repo: Repository, path: str, change: PathChange
) -> Iterator[DiffLine]:
    """Yield the changed lines of a source file, except those of its inline tests."""
    old, new = (
        strip_inline_tests(path, blob).decode(errors="replace").rstrip().splitlines()
        for blob in read_blobs(repo, [change.old_oid, change.new_oid])
    )
    for line in islice(difflib.unified_diff(old, new, n=0), 2, None):  # past the two file names
        if line.startswith(("+", "-")):
            yield DiffLine(path, line[0] == "+", line[1:])
