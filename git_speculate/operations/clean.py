"""`clean`: removing worktrees and caches without losing work."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from git_speculate.engine.salvage import salvage_race
from git_speculate.race.state import Attempt, Race
from git_speculate.repo.merge.merged_races import find_merged_race_ids
from git_speculate.repo.object_cache import clear_object_cache
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.deletion import (
    delete_stored_race,
    find_unmerged_refs,
    list_race_branches,
)
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.migrations import repair_non_commit_branches
from git_speculate.repo.store.races import (
    LOCAL_ATTEMPT_REF_PREFIX,
    find_race,
    format_attempt_ref,
    load_all_races,
)
from git_speculate.repo.worktree import Worktree
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import measure_disk_usage, remove_path
from git_speculate.util.text import format_list
from git_speculate.workspaces.base_cache import evict_cached_bases
from git_speculate.workspaces.base_setup import get_base_cache_prefix


class SavedWork(Struct):
    """The ref of a stash-like commit of uncommitted work, and the command that restores it."""

    ref: str
    restore: str


class CleanResult(Struct, rename="camel"):
    """The items that `clean` removed, or in a dry run would remove."""

    dry_run: bool
    freed_bytes: int = 0
    worktrees: list[str] = []
    branches: list[str] = []
    saved: list[SavedWork] = []
    skipped: list[str] = []  # a message for each item that was kept
    ignored: list[str] = []  # the ignored paths that were deleted with the worktrees
    unsaved: list[str] = []  # the files that could not be saved, and were deleted by --force
    forgotten: list[str] = []  # race ids


@dataclass
class RaceCleaner:
    """One run of `clean`."""

    repo: Repository
    dry_run: bool
    delete_branches: bool
    force: bool
    delete_records: bool = False

    def __post_init__(self) -> None:
        self._store = ObjectStore(self.repo)
        self._result = CleanResult(self.dry_run)
        self._merged_ids: set[str] = set()
        self._saved_trees: dict[str, str] = {}  # by ref, since a dry run writes no refs

    def clean_races(
        self, race_name: str | None, *, all_races: bool, min_age_seconds: float | None
    ) -> CleanResult:
        """Clean `race_name`, or else the caches and the latest race, `all_races` or old races."""
        repo = self.repo
        stored_races = [find_race(repo, race_name)] if race_name else load_all_races(repo)[0]
        if not all_races and min_age_seconds is None:
            stored_races = stored_races[:1]
        cutoff_time = time.time() - min_age_seconds if min_age_seconds else float("inf")
        races = [stored.race for stored in stored_races if stored.race.started_at <= cutoff_time]
        if self.delete_branches or self.delete_records:
            self._merged_ids = find_merged_race_ids(repo, races)
        for race in races:
            try:
                self._clean_race(race.id)
            except SpeculateError as error:
                if race_name:
                    raise
                self._result.skipped.append(str(error))
        if not race_name:
            prefix = get_base_cache_prefix(repo)
            self._result.freed_bytes += evict_cached_bases(
                prefix=prefix, min_idle_seconds=min_age_seconds or 0, dry_run=self.dry_run
            )
            if not self.dry_run and min_age_seconds is None:
                clear_object_cache(repo.common_dir)
        return self._result

    def _clean_race(self, race_id: str) -> None:
        skipped = self._result.skipped
        with LocalRace(self.repo, race_id) as local_race:
            stored_race = find_race(self.repo, race_id)  # reload it under the lock
            if stored_race.race.owner:
                hint = f"run `git speculate recover {race_id}` first"
                raise SpeculateError("owned", f"race {race_id} has not been recovered; {hint}")
            if stored_race.race.needs_cleanup and self.dry_run:
                skipped.append(f"would save the interrupted work of race {race_id}, then clean it")
                return
            race = salvage_race(self._store, local_race, stored_race).race
            if not self.dry_run:
                repair_non_commit_branches(self._store, race)
            skipped_count = len(skipped)
            for attempt in race.attempts:
                try:
                    self._clean_worktree(race, attempt, Worktree(self.repo, local_race, attempt))
                except (SpeculateError, OSError) as error:
                    skipped.append(f"kept {local_race.get_worktree_path(attempt)}: {error}")
            self._clean_local_files(race, local_race)
            if self.delete_records:
                reason = self._get_retention_reason(race, len(skipped) > skipped_count)
                if not reason:
                    self._delete_record(race, local_race)
                    return
                skipped.append(f"kept the record of race {race.id}, as {reason}")
            if self.delete_branches:
                self._delete_branches(race)

    def _clean_worktree(self, race: Race, attempt: Attempt, worktree: Worktree) -> None:
        result = self._result
        if worktree.relocated_path:
            raise SpeculateError("repository", "it was moved, or its path contains a symbolic link")
        if worktree.path == self.repo.root:
            raise SpeculateError("usage", "you are in it; run this from your own checkout")
        worktree.repair_registration(race.baseline)
        if worktree.exists:
            if worktree.is_locked and not (self.force and attempt.cleanup_error):
                raise SpeculateError("owned", "it is locked; run `git worktree unlock` on it")
            unsaved_paths = self._save_uncommitted_work(race, attempt, worktree)
            result.unsaved += [f"{worktree.path}/{path}" for path in unsaved_paths]
            result.ignored += [f"{worktree.path}/{path}" for path in worktree.list_ignored_paths()]
            result.worktrees.append(str(worktree.path))
            result.freed_bytes += measure_disk_usage(worktree.path)
        if not self.dry_run:
            worktree.remove()

    def _save_uncommitted_work(self, race: Race, attempt: Attempt, worktree: Worktree) -> list[str]:
        """Save the changes in `worktree`. Return the unsaved paths, which require `force`."""
        store = self._store
        index_tree, (tree, unsaved_paths) = worktree.snapshot_index_and_files()
        if unsaved_paths and not self.force:
            paths = format_list(unsaved_paths)
            message = f"{paths} is too large or unreadable to save, or is a repository"
            raise SpeculateError("io", f"{message}; take what you need, or use --force")
        head = worktree.git.try_read_text("rev-parse", "--quiet", "--verify", "HEAD^{commit}")
        head = head or attempt.commit or race.baseline
        branch = worktree.git.try_read_text("symbolic-ref", "--quiet", "HEAD")
        if branch and index_tree == tree == self.repo.git.read_text("rev-parse", head + "^{tree}"):
            return unsaved_paths
        # The ref is local, since the race's credentials and the user's are both unknown here.
        names = (f"cleaned/{number}" for number in itertools.count(1))
        refs = (format_attempt_ref(race.id, attempt, name, is_local=True) for name in names)
        ref = next(ref for ref in refs if not store.read_ref(ref))
        if not self.dry_run:
            index = store.write_commit(index_tree, [head], f"Index of {attempt.key}")
            stash = store.write_commit(tree, [head, index], f"Uncommitted work of {attempt.key}")
            store.set_ref_and_verify(ref, stash, head)
        self._saved_trees[ref] = tree
        restore_command = f"git switch --detach {head[:12]} && git stash apply {ref}"
        self._result.saved.append(SavedWork(ref, restore_command))
        return unsaved_paths

    def _clean_local_files(self, race: Race, local_race: LocalRace) -> None:
        # An attempt's git directory remains only if its commits could not be imported.
        unimported_names = {attempt.name for attempt in race.attempts if attempt.cleanup_error}
        for directory in local_race.scratch_directory.glob("*"):
            if directory.name in unimported_names and not self.force:
                message = f"kept {directory}, whose commits were not imported; --force removes it"
                self._result.skipped.append(message)
            else:
                self._remove_path(directory)
        self._remove_path(local_race.events_path)
        self._remove_path(local_race.log_directory)
        if not self.dry_run:
            local_race.remove_empty_worktrees_directory()

    def _get_retention_reason(self, race: Race, has_files: bool) -> str | None:
        """Return why the record of `race` must not be deleted, or None."""
        if has_files:
            return "some of its files are kept"
        if refs := self._get_checked_out_refs().intersection(list_race_branches(self.repo, race)):
            return f"{format_list(sorted(refs))} is checked out"
        if not self.force:
            is_merged = race.id in self._merged_ids
            if unmerged := find_unmerged_refs(self.repo, race, is_merged, self._saved_trees):
                return f"it has unmerged work in {format_list(unmerged)}; --force deletes that"
        return None

    def _delete_record(self, race: Race, local_race: LocalRace) -> None:
        result = self._result
        refs = list_race_branches(self.repo, race)
        result.branches += [ref.removeprefix("refs/heads/") for ref in refs]
        prefix = f"{LOCAL_ATTEMPT_REF_PREFIX}{race.id}/"
        result.saved = [work for work in result.saved if not work.ref.startswith(prefix)]
        result.forgotten.append(race.id)
        if not self.dry_run:
            delete_stored_race(self._store, race)
            remove_path(local_race.directory)

    def _delete_branches(self, race: Race) -> None:
        checked_out_refs = self._get_checked_out_refs()
        unmerged_winner = None if race.id in self._merged_ids else race.winner
        for attempt in race.attempts:
            ref = f"refs/heads/{attempt.branch}"
            if not (tip := self._store.read_ref(ref)):
                continue
            has_moved = tip not in (attempt.commit, race.baseline)
            is_protected = has_moved or attempt is race.latest_attempts.get(unmerged_winner or "")
            if ref in checked_out_refs:
                self._result.skipped.append(f"kept {attempt.branch}, which is checked out")
            elif is_protected and not self.force and not self.repo.is_ancestor(tip, "HEAD"):
                reason = "a winner or a branch of yours that is not merged; --force deletes it"
                self._result.skipped.append(f"kept {attempt.branch}, {reason}")
            else:
                self._result.branches.append(attempt.branch)
                if self.dry_run:
                    continue
                if has_moved:
                    tip_ref = format_attempt_ref(race.id, attempt, "tip", is_local=True)
                    self._store.set_ref(tip_ref, tip, "clean")
                self._store.compare_and_swap_ref(ref, tip, None, "clean")

    def _get_checked_out_refs(self) -> set[str]:
        """Return the branches that are checked out in worktrees that this run does not remove."""
        removed_paths = set(self._result.worktrees)
        worktrees = self.repo.list_worktrees().items()
        return {ref for path, ref in worktrees if ref and str(path) not in removed_paths}

    def _remove_path(self, path: Path) -> None:
        if path.exists():
            self._result.freed_bytes += measure_disk_usage(path)
        if not self.dry_run:
            remove_path(path)
