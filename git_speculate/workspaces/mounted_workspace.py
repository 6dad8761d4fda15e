"""Workspaces whose files are in a host directory: overlays on the base, or copies of it."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from itertools import batched, count
from pathlib import Path
from posixpath import dirname

from git_speculate.repo.changes import ABSENT_MODE, GITLINK_MODE, diff_trees, has_object
from git_speculate.repo.import_limits import DEFAULT_LIMIT, ImportLimit, LimitedQuarantine
from git_speculate.repo.quarantine import Quarantine
from git_speculate.repo.worktree import (
    checkout_changed_paths,
    checkout_paths_from_commit,
    checkout_paths_from_index,
    get_overlay_work_directory,
)
from git_speculate.repo.worktree_snapshot import (
    DirectoryScan,
    PreexistingFiles,
    scan_workspace_directory,
)
from git_speculate.sandboxes.protocol import Sandbox
from git_speculate.util.files import (
    compute_blob_id,
    copy_directory_contents,
    has_same_content_and_mode,
    is_under_any_prefix,
    iter_path_prefixes,
    remove_path,
    rewrite_embedded_paths,
)
from git_speculate.util.mounts import Mount
from git_speculate.workspaces.base import Base
from git_speculate.workspaces.file_snapshot import (
    PathChanges,
    TrackedFileSnapshot,
    TrackedPaths,
    TreeBuilder,
)
from git_speculate.workspaces.git_directory import write_branch_ref
from git_speculate.workspaces.protocol import WorkspaceContents, WorkspaceRole
from git_speculate.workspaces.work_extraction import CORRUPTED_BASE_MARKER
from git_speculate.workspaces.workspace_sandbox import WorkspaceConfig, WorkspaceSandbox

_MAX_PATHS_PER_COMMAND = 200  # keeps the argument list below the kernel's limit
# A failure is ignored: an agent that has broken its git directory affects only itself.
_RESET_HEAD_SCRIPT = (
    'rm -f "$(git rev-parse --git-dir)/index.lock"; '
    "git -c core.hooksPath=/dev/null reset -q {commit} || :"
)


class MountedWorkspace(WorkspaceSandbox, ABC):
    """A sandbox on `directory`, with the git operations of the `Workspace` protocol.

    The host never writes to `directory` while the sandbox is open, since a symlink there can point
    anywhere. To change a file, the host stages it and the sandbox copies it in.

    A subclass implements `create_writable_mount` and `scan_directory`, and can override
    `configure_sandbox`, `rewrite_paths` and `list_unverified_deletions`.
    """

    def __init__(
        self,
        config: WorkspaceConfig,
        base: Base,
        role: WorkspaceRole,
        role_name: str,
        worktree_path: Path | None = None,
    ) -> None:
        super().__init__(config, base, role, role_name)
        self.directory = worktree_path or self.scratch_directory / "files"
        self.is_persistent = worktree_path is not None
        self.checked_out_commit = config.baseline
        self._index_path = self.scratch_directory / "index"
        self._is_mounted = False
        self._head_after_checkout: str | None = None  # the checkout can fail to move HEAD
        self._cached_contents: tuple[DirectoryScan, str, WorkspaceContents] | None = None
        self._staging_counter = count(1)
        self._snapshot: TrackedFileSnapshot | None = None

    @abstractmethod
    def create_writable_mount(self, source: Path, directory: Path) -> Mount:
        """Return a mount with the content of `source`, whose writes go only to `directory`."""

    @abstractmethod
    def scan_directory(self) -> DirectoryScan:
        """Return the paths that were written or removed, relative to the base."""

    def configure_sandbox(self, *, with_home: bool) -> None:
        """Create the mounts of the files and of HOME, and pass them to `configure_mounts`."""
        tree_mount = self.create_writable_mount(self.base.tree_directory, self.directory)
        home_mount = Mount(self.scratch_directory / "home", "", writable=True)
        home_mount.source.mkdir(parents=True)
        if with_home and any(self.base.home_directory.iterdir()):
            home_mount = self.create_writable_mount(self.base.home_directory, home_mount.source)
        relocations = self.rewrite_paths(home_mount.source)
        is_agent = self.role.purpose == "agent"  # only an agent's commits are kept
        self.configure_mounts(tree_mount, home_mount, relocations, use_full_stat=is_agent)

    def rewrite_paths(self, home_directory: Path) -> Mapping[Path, Path]:
        """Rewrite the absolute paths in the files. Return {old path: new path}."""
        return {}

    def list_unverified_deletions(self, commit: str) -> list[str]:
        """Return the paths that `commit` deletes, but which the sandbox may still see."""
        return []

    def prepare_mounts(self, *, with_home: bool = True) -> None:
        """Mount the base's files and, if `with_home`, what `setup` wrote to HOME."""
        self.configure_sandbox(with_home=with_home)
        self._is_mounted = True

    def open(self) -> Sandbox:
        if not self._is_mounted:
            self._collect_preexisting_files().save_record(self.scratch_directory)
            self.prepare_mounts()
        return super().open()

    def close(self) -> bool:
        if self.base.is_corrupted and self._is_mounted:
            (self.scratch_directory / CORRUPTED_BASE_MARKER).touch()
        return super().close()

    def import_head(self, known_commit: str) -> str | None:
        quarantine = LimitedQuarantine(self.config.repo, self.git_dir)
        head = quarantine.read_head_commit()
        if head is None or head in (known_commit, self._head_after_checkout):
            return None
        quarantine.import_objects([head], self.config.baseline)
        return head

    def write_tree(
        self,
        commit: str,
        limit: ImportLimit = DEFAULT_LIMIT,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> WorkspaceContents:
        repo, baseline = self.config.repo, self.config.baseline
        scan = self._scan_changes()
        if self._cached_contents and self._cached_contents[:2] == (scan, commit):
            contents = self._cached_contents[2]
            if contents.tree is None or has_object(repo, contents.tree):  # it can have been pruned
                return contents
        builder = TreeBuilder(repo, self.base, baseline, self.directory, self._index_path)
        contents = builder.write_tree(scan, commit, limit, check_cancelled)
        self._cached_contents = (scan, commit, contents)
        return contents

    def diff_baseline(self, commit: str) -> PathChanges:
        return diff_trees(self.config.repo, self.config.baseline, commit)

    def get_tracked_paths(self, commit: str) -> TrackedPaths:
        return TrackedPaths(self.base.tracked_paths, self.diff_baseline(commit))

    def list_modified_submodule_files(self, commit: str) -> list[str]:
        if not self.base.manifest.submodules:
            return []
        scan = self._scan_changes()
        touched = scan.removed | scan.file_fingerprints.keys()
        committed = set(self.diff_baseline(commit))
        paths = (path for path in self.base.submodule_files if is_under_any_prefix(path, touched))
        return sorted(path for path in paths if not is_under_any_prefix(path, committed))

    def snapshot_tracked_files(self) -> None:
        tracked = self.get_tracked_paths(self.checked_out_commit)
        scan = self._scan_changes()
        self._snapshot = TrackedFileSnapshot(
            self.base.tree_directory, self.directory, scan, tracked
        )

    def list_changes_since_snapshot(self, commit: str) -> list[str]:
        assert self._snapshot
        scan = self._scan_changes()
        return self._snapshot.list_changed_paths(scan, self.get_tracked_paths(commit))

    def checkout_commit(self, commit: str, *, tree_ish: str | None = None) -> None:
        tree_ish = tree_ish or commit
        changes = diff_trees(self.config.repo, self.write_tree(commit).tree or commit, tree_ish)
        deletions = self.list_unverified_deletions(commit)
        if not changes and not deletions and self._read_head() == commit:
            self.checked_out_commit = commit
            return  # the common case, in which a reset would only stat every file
        staged_directory = self._create_staged_directory()
        if written := [path for path, change in changes.items() if change.new_mode != ABSENT_MODE]:
            git = self.config.repo.create_hardened_git(staged_directory, self._index_path)
            checkout_paths_from_commit(git, tree_ish, written)
        reset_script = _RESET_HEAD_SCRIPT.format(commit=commit)
        self._apply_staged_changes(staged_directory, changes, commit, deletions, reset_script)

    def checkout_initial_commit(self, commit: str, *, undo_setup: bool) -> None:
        """Check out `commit` before the first command, while the host can write the index.

        That avoids a stat of every file. `undo_setup` also reverts the changes of `setup`.
        """
        config, manifest = self.config, self.base.manifest
        if commit == config.baseline and not undo_setup:
            return
        changes = self.diff_baseline(commit)
        staged_directory = self._create_staged_directory()
        git = config.repo.create_hardened_git(staged_directory, self.git_dir / "index")
        checkout_changed_paths(git, config.baseline, commit)
        write_branch_ref(self.git_dir, self.role.branch, commit)
        setup_outputs: set[str] = set()
        if undo_setup:
            included = {*iter_path_prefixes(path) for path in config.included_paths}
            setup_outputs = (set(manifest.setup_outputs) - included) | set(manifest.modified)
            if restored := [path for path in manifest.modified if path not in changes]:
                checkout_paths_from_index(git, restored)
        self._apply_staged_changes(staged_directory, changes, commit, setup_outputs)

    def _scan_changes(self) -> DirectoryScan:
        if not self._is_mounted:
            return DirectoryScan()
        scan = self.scan_directory()
        if excluded := self.config.mounted_or_lent_paths:
            scan.file_fingerprints = {
                path: fingerprint
                for path, fingerprint in scan.file_fingerprints.items()
                if not is_under_any_prefix(path, excluded)
            }
        return scan

    def _collect_preexisting_files(self) -> PreexistingFiles:
        config, base = self.config, self.base
        blob_ids = {
            path: compute_blob_id(base.tree_directory / path, config.repo.object_format)
            for path in base.manifest.modified
            if (base.tree_directory / path).is_file()
        }
        untracked = sorted(base.preexisting_paths | config.mounted_or_lent_paths)
        return PreexistingFiles(untracked, base.manifest.lent, config.included_paths, blob_ids)

    def _create_staged_directory(self) -> Path:
        directory = self.staging_directory / str(next(self._staging_counter))
        directory.mkdir()
        return directory

    def _apply_staged_changes(
        self,
        staged_directory: Path,
        changes: PathChanges,
        commit: str,
        removed_paths: Iterable[str],
        last_command: str = ":",
    ) -> None:
        """In the sandbox, remove `changes` and `removed_paths`, and copy in `staged_directory`."""
        # A gitlink's directory stays, since it can contain a repository that the agent created.
        replaced = [path for path, change in changes.items() if change.new_mode != GITLINK_MODE]
        parents = {dirname(path) for path in changes if changes[path].new_mode == ABSENT_MODE}
        self.config.git_directory_factory.export_commit(self.git_dir, commit)
        script = [
            *_format_batched_commands("rm -rf -- {} || exit", {*removed_paths, *replaced}),
            *_format_batched_commands("rmdir -p -- {} 2>/dev/null", parents - {""}),
            'cp -RPfp "$staged/." . || exit',  # the index can hold the files' modification times
            last_command,
        ]
        self.run_with_staged_files(staged_directory, "\n".join(script))
        remove_path(staged_directory)
        self.checked_out_commit = commit
        self._head_after_checkout = self._read_head()

    def _read_head(self) -> str | None:
        return Quarantine(self.config.repo, self.git_dir).read_head_commit()


class CopyWorkspace(MountedWorkspace):
    """A full copy of the base, whose changes are the difference between two scans."""

    _initial_scan: DirectoryScan

    def configure_sandbox(self, *, with_home: bool) -> None:
        super().configure_sandbox(with_home=with_home)
        self._initial_scan = scan_workspace_directory(self.directory, layered=False)

    def create_writable_mount(self, source: Path, directory: Path) -> Mount:
        copy_directory_contents(source, directory)
        return Mount(directory, "", writable=True)

    def scan_directory(self) -> DirectoryScan:
        scan = scan_workspace_directory(self.directory, layered=False)
        scan = scan.get_changes_since(self._initial_scan)
        # A provider that copies files back from its sandbox can rewrite all of them.
        for path in scan.file_fingerprints.keys() & self._initial_scan.file_fingerprints.keys():
            if has_same_content_and_mode(self.directory / path, self.base.tree_directory / path):
                self._initial_scan.file_fingerprints[path] = scan.file_fingerprints.pop(path)
        return scan


class HostWorkspace(CopyWorkspace):
    """A copy on a platform without mounts, where the paths embedded in files must be rewritten."""

    def rewrite_paths(self, home_directory: Path) -> Mapping[Path, Path]:
        base, lender = self.base, self.config.lender
        relocations = lender.relocate_to_workspace(self.directory, self.scratch_directory)
        if self.config.options.setup:  # its outputs embed the base's paths
            outputs = [self.directory / path for path in base.manifest.setup_outputs]
            mapping = {base.tree_directory: self.directory, base.home_directory: home_directory}
            rewrite_embedded_paths([home_directory, *outputs], mapping)
        return relocations


class OverlayWorkspace(MountedWorkspace):
    """An overlay on the base. `directory` is the upper layer, so it contains only the changes."""

    def create_writable_mount(self, source: Path, directory: Path) -> Mount:
        directory.mkdir(parents=True, exist_ok=True)
        work_directory = get_overlay_work_directory(directory)
        work_directory.mkdir(parents=True)
        return Mount(directory, "", writable=True, lower=source, work=work_directory)

    def scan_directory(self) -> DirectoryScan:
        return scan_workspace_directory(self.directory, layered=True)

    def list_unverified_deletions(self, commit: str) -> list[str]:
        # A sandbox can forge the `opaque` attribute by which a directory hides the base's files.
        changes = self.diff_baseline(commit)
        if not (deleted := [path for path in changes if changes[path].new_mode == ABSENT_MODE]):
            return []
        written = set(self._scan_changes().file_fingerprints)
        prefixes = {*iter_path_prefixes(path) for path in written}
        deleted = [path for path in deleted if path not in prefixes]
        return [path for path in deleted if not is_under_any_prefix(path, written)]


def _format_batched_commands(template: str, paths: set[str]) -> list[str]:
    batches = batched(sorted(paths), _MAX_PATHS_PER_COMMAND, strict=False)
    return [template.format(shlex.join(batch)) for batch in batches]
