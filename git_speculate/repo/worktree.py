"""An attempt's linked worktree: registered empty, and released to the user after its sandbox."""

import itertools
import os
import shutil
from pathlib import Path

from git_speculate.race.state import Attempt
from git_speculate.repo.changes import ABSENT_MODE, GITLINK_MODE, diff_trees
from git_speculate.repo.git import Git
from git_speculate.repo.ignored_files import list_ignored_paths
from git_speculate.repo.import_limits import (
    CANCELLED_ATTEMPT_LIMIT,
    DEFAULT_LIMIT,
    is_file_too_large,
)
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import WORKTREE_OWNER_FILE, LocalRace
from git_speculate.repo.worktree_snapshot import (
    DirectoryScan,
    PreexistingFiles,
    TreeSnapshot,
    WorktreeEdits,
    find_worktree_edits,
    list_skip_worktree_paths,
    scan_workspace_directory,
    update_index,
    write_tree_snapshot,
)
from git_speculate.util.files import (
    has_no_symlink_parent,
    is_under_any_prefix,
    remove_path,
    resolve_git_dir,
    restore_read_permission,
)

_LOCK_REASON = "git speculate is using it\n"
_DISABLED_GIT_DIR_NAME = ".git.disabled"


class Worktree:
    """The directory of one attempt's files, and its entry in .git/worktrees."""

    def __init__(self, repo: Repository, local_race: LocalRace, attempt: Attempt) -> None:
        self._repo = repo
        self._attempt = attempt
        self._scratch_directory = local_race.scratch_directory / attempt.name
        self.path = local_race.get_worktree_path(attempt)
        self._admin_dir = repo.common_dir / f"worktrees/speculate.{local_race.id}.{attempt.name}"
        self._index_path = self._admin_dir / "index"
        self._lock_path = self._admin_dir / "locked"

    @property
    def git(self) -> Git:
        return self._repo.create_hardened_git(self.path, git_dir=self._admin_dir)

    @property
    def exists(self) -> bool:
        return self.path.is_dir() and os.path.realpath(self.path) == str(self.path)

    @property
    def is_registered(self) -> bool:
        return (self._admin_dir / "gitdir").exists()

    @property
    def is_locked(self) -> bool:
        return self._lock_path.exists()

    @property
    def is_in_use(self) -> bool:
        """Whether a sandbox's files are here, and are not yet released to the user."""
        return self.exists and self.is_locked and (self._scratch_directory / "git").is_dir()

    @property
    def relocated_path(self) -> Path | None:
        """The new path, if the user has moved it with `git worktree move` or behind a symlink."""
        if self.exists:
            return None
        if os.path.lexists(self.path):
            return self.path
        path = self._read_registered_path()
        if path is None or (git_dir := resolve_git_dir(path)) is None:
            return None
        if git_dir == self._admin_dir:
            return path
        # `path` belongs to the repository that this one was copied from, unless both were moved.
        has_other_owner = git_dir.exists() or path.with_name(WORKTREE_OWNER_FILE).exists()
        return None if has_other_owner else path

    def register(self, branch: str, index_path: Path | None = None) -> None:
        """Register the worktree on `branch`, with a copy of `index_path`, and check out nothing."""
        # dulwich's `add_worktree` always checks out, and corrupts submodules and reftables.
        admin_dir = self._admin_dir
        self.path.mkdir(parents=True, exist_ok=True)
        admin_dir.mkdir(parents=True, exist_ok=True)
        self._lock_path.write_text(_LOCK_REASON)
        (admin_dir / "commondir").write_text("../..\n")
        # With extensions.worktreeConfig, a bare repository's core.bare would hold here too.
        (admin_dir / "config.worktree").write_text("[core]\n\tbare = false\n")
        if self._repo.is_reftable:
            (admin_dir / "HEAD").write_text("ref: refs/heads/.invalid\n")
            (admin_dir / "refs").mkdir(exist_ok=True)
            (admin_dir / "reftable").mkdir(exist_ok=True)
            (admin_dir / "reftable/tables.list").touch()
            self.git.run("symbolic-ref", "HEAD", f"refs/heads/{branch}")
        else:
            (admin_dir / "HEAD").write_text(f"ref: refs/heads/{branch}\n")
        if index_path:
            shutil.copyfile(index_path, self._index_path)
        self._write_gitdir_links()

    def release_to_user(self, baseline: str, commit: str) -> None:
        """Make it safe to run git here, with an index at `commit`, and unlock the worktree."""
        layered = self._attempt.layered
        if not self.is_registered:
            self.register(self._attempt.branch)
        scan = scan_workspace_directory(self.path, layered=layered)
        self._write_gitdir_links()
        for path in scan.nested_repositories:
            _disable_git_dir(self.path / path)
        if self.is_locked:  # the whiteouts can be read only once
            (self._admin_dir / "index.lock").unlink(missing_ok=True)
            written_paths = set(diff_trees(self._repo, baseline, commit))
            if stash := self._attempt.stash:  # uncommitted files removed for a validation
                self.restore_uncommitted_changes(*stash)
                written_paths.update(diff_trees(self._repo, *stash))
            self._write_index(self.git, commit, scan, written_paths)
            self._lock_path.unlink()
        if scan.special_files:
            for path in scan_workspace_directory(self.path, layered=layered).special_files:
                (self.path / path).unlink()
        remove_path(get_overlay_work_directory(self.path))

    def repair_registration(self, baseline: str) -> None:
        """Repair a released worktree after its repository was moved or copied."""
        if not self.exists:
            if self.relocated_path is None:
                remove_path(self._admin_dir)
        elif not self.is_registered:  # git pruned it while its path was wrong
            self.register(self._attempt.branch)
            commit = self._repo.resolve_commit(f"refs/heads/{self._attempt.branch}") or baseline
            self._write_index(self.git, commit, self._scan_files(), set())
            self._lock_path.unlink()
        elif (
            resolve_git_dir(self.path) != self._admin_dir
            or self._read_registered_path() != self.path
        ):
            self._write_gitdir_links()

    def recreate_from_branch(self) -> None:
        self.register(self._attempt.branch)
        _disable_lfs_downloads(self.git).run("read-tree", "--reset", "-u", "HEAD")
        self._lock_path.unlink()

    def restore_uncommitted_changes(self, commit: str, uncommitted_commit: str) -> None:
        """Apply the diff from `commit` to `uncommitted_commit` to the files, but not the index."""
        written_paths = []
        for path, change in diff_trees(self._repo, commit, uncommitted_commit).items():
            file = self.path / path
            if change.new_mode == ABSENT_MODE:
                if has_no_symlink_parent(file) and not file.is_dir():
                    remove_path(file)
            elif change.new_mode != GITLINK_MODE:
                written_paths.append(path)
        with self.git.use_temporary_index() as git:
            checkout_paths_from_commit(git, uncommitted_commit, written_paths)

    def checkout_skipped_files(self) -> None:
        """Check out the files that a layered workspace left in its base."""
        git = _disable_lfs_downloads(self.git)
        skipped_paths = list_skip_worktree_paths(git)
        update_index(git, "--no-skip-worktree", skipped_paths)
        missing_paths = (path for path in skipped_paths if not os.path.lexists(self.path / path))
        git.run_on_paths("checkout-index", "--index", paths=missing_paths)

    def snapshot_agent_changes(self) -> TreeSnapshot:
        """Write a tree of the agent's files. Call this directly after `release_to_user`."""
        with self.git.use_temporary_index(self._index_path) as git:
            edits = self._find_edits_and_make_readable(git, self._scan_files())
            edits = self._exclude_preexisting_files(edits)
            return write_tree_snapshot(git, edits, CANCELLED_ATTEMPT_LIMIT)

    def snapshot_running_attempt(self, baseline: str) -> TreeSnapshot:
        """Write a tree of the files of an agent that may still be running, and modify none."""
        layered = self._attempt.layered
        scan = scan_workspace_directory(self.path, layered=layered, restore_permissions=False)
        with self.git.use_temporary_index() as git:
            self._write_index(git, baseline, scan, set())
            edits = self._exclude_preexisting_files(find_worktree_edits(git, scan))
            return write_tree_snapshot(git, edits, DEFAULT_LIMIT)

    def snapshot_index_and_files(self) -> tuple[str, TreeSnapshot]:
        """Write a tree of the index, and one of all files that are not ignored."""
        scan = self._scan_files()
        with self.git.use_temporary_index(self._index_path) as git:
            index_tree = git.try_read_text("write-tree", allowed_statuses=(0, 128))
            records = git.read_records("ls-files", "-z", "-v")
            assumed_unchanged = [record[2:] for record in records if record[0].islower()]
            update_index(git, "--no-assume-unchanged", assumed_unchanged)
            edits = self._find_edits_and_make_readable(git, scan)
            tree, unsaved = write_tree_snapshot(git, edits, DEFAULT_LIMIT)
        # A tree cannot hold the history of a nested repository.
        if git_dirs := [path for path in scan.nested_repositories if (self.path / path).is_dir()]:
            ignored = {path.removesuffix("/") for path in self.list_ignored_paths()}
            unsaved += [path for path in git_dirs if not is_under_any_prefix(path, ignored)]
        return index_tree or tree, TreeSnapshot(tree, unsaved)  # an unmerged index has no tree

    def list_ignored_paths(self) -> list[str]:
        return list_ignored_paths(self.git)

    def remove(self) -> None:
        # The rename is atomic, so a crash leaves a complete worktree or none.
        removed_path = self.path.with_name(f"{self.path.name}.removed")
        remove_path(removed_path)
        if self.exists:
            self.path.rename(removed_path)
        remove_path(self._admin_dir)
        remove_path(removed_path)
        remove_path(get_overlay_work_directory(self.path))

    def _read_registered_path(self) -> Path | None:
        if not self.is_registered:
            return None
        gitfile = os.fsdecode((self._admin_dir / "gitdir").read_bytes()).removesuffix("\n")
        return Path(os.path.normpath(self._admin_dir / gitfile)).parent  # it may be relative

    def _write_gitdir_links(self) -> None:
        """Make the worktree's .git file and its entry in .git/worktrees point to each other."""
        gitfile = self.path / ".git"
        # A symlink or a directory with `commondir` is a placeholder for the sandbox's .git.
        if gitfile.is_dir(follow_symlinks=False) and not (gitfile / "commondir").is_file():
            _disable_git_dir(gitfile)
        remove_path(gitfile)
        gitfile.write_bytes(b"gitdir: %s\n" % bytes(self._admin_dir))
        (self._admin_dir / "gitdir").write_bytes(bytes(gitfile) + b"\n")

    def _write_index(self, git: Git, commit: str, scan: DirectoryScan, written: set[str]) -> None:
        """Read `commit` into the index. The paths in `written` differ from the base's."""
        git.run("read-tree", commit)
        if self._attempt.layered:
            upper_paths = written | scan.removed | scan.file_fingerprints.keys()
            tracked_paths = git.read_records("ls-files", "-z")
            skipped = [path for path in tracked_paths if not is_under_any_prefix(path, upper_paths)]
            update_index(git, "--skip-worktree", skipped)
        # A refresh reads every file, except those that are assumed to be unchanged.
        oversized_paths = self._find_oversized_edits(git, commit, scan)
        update_index(git, "--assume-unchanged", oversized_paths)
        git.run("update-index", "-q", "--ignore-submodules", "--refresh", allowed_statuses=(0, 1))
        update_index(git, "--no-assume-unchanged", oversized_paths)

    def _find_oversized_edits(self, git: Git, commit: str, scan: DirectoryScan) -> list[str]:
        """Return the tracked files over the size limit that have another size in `commit`."""
        paths = {path for path in scan.file_fingerprints if is_file_too_large(self.path / path)}
        records = git.read_records("ls-tree", "-r", "-z", "--long", commit) if paths else []
        return [
            path
            for entry, path in (record.split("\t", 1) for record in records)
            if path in paths and entry.split()[3] != str((self.path / path).lstat().st_size)
        ]

    def _find_edits_and_make_readable(self, git: Git, scan: DirectoryScan) -> WorktreeEdits:
        edits = find_worktree_edits(git, scan)
        for path in (*edits.modified, *edits.untracked):
            restore_read_permission(self.path / path)
        return edits

    def _exclude_preexisting_files(self, edits: WorktreeEdits) -> WorktreeEdits:
        preexisting = PreexistingFiles.load_record(self._scratch_directory)
        excluded = {*preexisting.untracked, *preexisting.lent}
        modified = [
            path
            for path in edits.modified
            if not preexisting.is_unchanged_since_setup(self.path, path, self._repo.object_format)
        ]
        untracked = [path for path in edits.untracked if not is_under_any_prefix(path, excluded)]
        untracked = [path for path in untracked if f"/{_DISABLED_GIT_DIR_NAME}" not in f"/{path}"]
        return WorktreeEdits(modified, edits.deleted, untracked)

    def _scan_files(self) -> DirectoryScan:
        return scan_workspace_directory(self.path, layered=False)


def get_overlay_work_directory(upper_directory: Path) -> Path:
    """Return a sibling of `upper_directory`, since overlayfs requires both on one mount."""
    return upper_directory.with_name(f".{upper_directory.name}.work")


def checkout_paths_from_commit(git: Git, commit: str, paths: list[str]) -> None:
    """Read `commit` into the index, and check out `paths`."""
    git.run("read-tree", commit)
    checkout_paths_from_index(git, paths)


def checkout_changed_paths(git: Git, old_commit: str, new_commit: str) -> None:
    """Move the index from `old_commit` to `new_commit`, and write only the files that differ."""
    _disable_lfs_downloads(git).run("read-tree", "-m", "-u", old_commit, new_commit)


def checkout_paths_from_index(git: Git, paths: list[str]) -> None:
    _disable_lfs_downloads(git).run_on_paths("checkout-index", "--force", paths=paths)


def _disable_lfs_downloads(git: Git) -> Git:
    """Return `git` offline, so that a candidate's .lfsconfig cannot make the host call a server."""
    return git.with_config(f"lfs.url=file://{os.devnull}", "lfs.skipDownloadErrors=true")


def _disable_git_dir(git_dir: Path) -> None:
    """Rename `git_dir`, so that git does not apply its config."""
    for number in itertools.count():
        new_path = git_dir.with_name(f"{_DISABLED_GIT_DIR_NAME}{number or ''}")
        if not os.path.lexists(new_path):
            git_dir.rename(new_path)
            return
