"""`diff`: a candidate's change, or the difference between two candidates."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from git_speculate.race.state import Attempt, Race
from git_speculate.repo.changes import has_object
from git_speculate.repo.git import Git, build_git_environment
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.races import find_attempt, find_race
from git_speculate.repo.worktree import Worktree
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import format_count, format_list

_MAX_SNAPSHOT_ATTEMPTS = 3


@dataclass(frozen=True)
class Comparison:
    """Two commits or trees to compare."""

    directory: Path  # git's working directory, to which paths are relative
    old: str
    new: str
    hints: list[str]  # a message for each side that is not exactly a candidate's commit

    def text(self, options: Sequence[str] = (), paths: Sequence[str] = ()) -> str:
        """Return the output of `git diff` with `options`, limited to `paths`."""
        process = Git(self.directory).run("diff", *options, self.old, self.new, "--", *paths)
        return process.stdout.decode(errors="replace")

    def show(
        self, options: Sequence[str] = (), paths: Sequence[str] = (), tool: str | None = None
    ) -> NoReturn:
        """Replace this process with `git diff`, which uses the user's pager and colours.

        With `tool`, run `git difftool` instead. An empty `tool` selects the configured one.
        """
        command = ["git", "-C", str(self.directory), "diff" if tool is None else "difftool"]
        if tool:
            command.append(f"--tool={tool}")
        command += [*options, self.old, self.new, "--", *paths]
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # git would inherit Python's SIG_IGN
        os.execvpe("git", command, build_git_environment())


class _DiffSide(NamedTuple):
    revision: str  # a commit or a tree
    hint: str | None = None


def build_comparison(directory: Path, race_name: str | None, keys: Sequence[str]) -> Comparison:
    """Compare two `keys`, or one with the baseline. Without `keys`, use the winner."""
    if len(keys) > 2:
        raise SpeculateError("usage", "give at most two keys, and put -- before any path")
    repo = Repository(directory)
    race = find_race(repo, race_name).race
    if not keys and not race.winner:
        hint = f"name a candidate: {format_list(race.agents, 10)}"
        raise SpeculateError("usage", f"race {race.id} has no winner; {hint}")
    sides = [_resolve_side(repo, race, key) for key in keys or [str(race.winner)]]
    *_, old, new = _DiffSide(race.baseline), *sides
    hints = [side.hint for side in sides if side.hint]
    return Comparison(directory, old.revision, new.revision, hints)


def _resolve_side(repo: Repository, race: Race, name: str) -> _DiffSide:
    attempt = find_attempt(race, name)
    key = attempt.key
    if not attempt.is_finalized and not attempt.is_mergeable:
        if side := _snapshot_running_attempt(repo, race, attempt):
            return side
        attempt = find_race(repo, race.id).race.get_attempt(attempt.name)  # it may just have ended
    if (work := attempt.uncommitted) and has_object(repo, work.commit):
        files = format_count(work.files, "file")
        if attempt.commit and (attempt.is_mergeable or attempt.verdict == "rejected"):
            hint = f"{key} also left {files} uncommitted; `git show {work.ref}` has that"
            return _DiffSide(attempt.commit, hint)
        return _DiffSide(work.commit, f"this includes the {files} that {key} left uncommitted")
    if not attempt.commit:
        hint = f"{key} has no commit here"
        if attempt.retained:
            hint += f"; `git speculate open {key} --race {race.id}` has its files"
        return _DiffSide(race.baseline, hint)
    if not has_object(repo, attempt.commit):
        message = f"the commit of {key} is not here; fetch {attempt.branch}"
        raise SpeculateError("not-found", message)
    return _DiffSide(attempt.commit)


def _snapshot_running_attempt(repo: Repository, race: Race, attempt: Attempt) -> _DiffSide | None:
    """Return a tree of the current files of `attempt`, or None unless they are in use here."""
    worktree = Worktree(repo, LocalRace(repo, race.id), attempt)
    last_error = None
    for _ in range(_MAX_SNAPSHOT_ATTEMPTS):
        if not worktree.is_in_use:
            return None
        try:
            tree, unsaved_paths = worktree.snapshot_running_attempt(race.baseline)
        except (SpeculateError, OSError) as error:  # a file changed while it was being read
            last_error = error
            continue
        hint = f"{attempt.key} has not ended; this is its work so far"
        if unsaved_paths:
            hint += f", without the large or unreadable {format_list(unsaved_paths)}"
        return _DiffSide(tree, hint)
    raise SpeculateError("io", f"the files of {attempt.key} keep changing; try again: {last_error}")
