"""A workspace in a Kubernetes pod."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from posixpath import basename

from git_speculate.repo.ignored_files import filter_ignored_paths
from git_speculate.repo.import_limits import DEFAULT_LIMIT, ImportLimit
from git_speculate.repo.worktree_snapshot import update_index
from git_speculate.sandboxes.kubernetes.volumes import MAX_SYNC_FILE_BYTES, RemoteMount
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import is_under_any_prefix, iter_path_prefixes
from git_speculate.util.logs import get_logger
from git_speculate.util.mounts import Mount
from git_speculate.workspaces.mounted_workspace import OverlayWorkspace
from git_speculate.workspaces.protocol import WorkspaceContents

logger = get_logger(__name__)

_LARGE_PATH_BYTES = 4 << 20
_FILE_OVERHEAD_BYTES = 4096  # the approximate transfer cost of a file, without its content


class PodWorkspace(OverlayWorkspace):
    """A pod with all files. After each command its changes are downloaded as an upper layer.

    HOME is not downloaded, nor are large ignored paths such as build output.
    """

    _is_closed = False
    _excluded_paths: Set[str] = frozenset()  # ignored paths whose changes stay in the pod
    _force_added_paths: Set[str] = frozenset()  # committed files under `_excluded_paths`
    _oversized_paths: Sequence[str] = ()

    def configure_sandbox(self, *, with_home: bool) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        # Every update of a base creates its manifest again, which changes this time.
        version = self.base.directory.stat().st_ctime_ns
        tree_mount = RemoteMount(
            self.directory,
            "",
            writable=True,
            lower=self.base.tree_directory,
            version=version,
            select_changes=self._select_download_batches,
            get_excluded_paths=lambda: sorted(self._excluded_paths),
            is_persistent=self.is_persistent,
        )
        home: Mount = RemoteMount(self.base.home_directory, "", disposable=True, version=version)
        if not with_home:
            home = Mount(self.scratch_directory / "home", "", disposable=True)
            home.source.mkdir(parents=True)
        self.configure_mounts(tree_mount, home)

    def write_tree(
        self,
        commit: str,
        limit: ImportLimit = DEFAULT_LIMIT,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> WorkspaceContents:
        self._download_committed_files(commit)
        contents = super().write_tree(commit, limit, check_cancelled)
        return contents._replace(unsaved_paths=[*contents.unsaved_paths, *self._oversized_paths])

    def snapshot_tracked_files(self) -> None:
        self._download_committed_files(self.checked_out_commit)
        super().snapshot_tracked_files()

    def list_changes_since_snapshot(self, commit: str) -> list[str]:
        self._download_committed_files(commit)
        tracked = self.get_tracked_paths(commit)
        oversized = {path for path in self._oversized_paths if path in tracked}
        return sorted(oversized.union(super().list_changes_since_snapshot(commit)))

    def close(self) -> bool:
        self._is_closed = True
        return super().close()

    def _download_committed_files(self, commit: str) -> None:
        """Download the excluded files that `git add --force` has put into `commit`."""
        if not self._excluded_paths or self._is_closed:
            return
        changes = self.diff_baseline(commit)
        force_added = {path for path in changes if is_under_any_prefix(path, self._excluded_paths)}
        if not force_added <= self._force_added_paths:
            self._force_added_paths |= force_added
            self.run_internal_script(":")  # every command ends with a download

    def _select_download_batches(self, sizes: Mapping[str, int]) -> Iterator[Iterable[str]]:
        """Yield the paths to download, from the `sizes` of all changed paths."""
        first_batch = set()
        if large_paths := _find_large_paths(sizes):
            # To apply its ignore rules, git needs the .gitignore files and the directories.
            first_batch = {path for path in sizes if basename(path) == ".gitignore"}
            first_batch |= {path for path in large_paths if sizes.get(path) == 0}
            first_batch = {path for path in first_batch if sizes[path] < _LARGE_PATH_BYTES}
            yield first_batch
        self._excluded_paths = self._find_excluded_paths(large_paths)
        paths = [path for path in sizes if path not in first_batch and self._should_download(path)]
        self._oversized_paths = [path for path in paths if sizes[path] > MAX_SYNC_FILE_BYTES]
        yield [path for path in paths if sizes[path] <= MAX_SYNC_FILE_BYTES]

    def _should_download(self, path: str) -> bool:
        is_tracked = path in self.base.tracked_paths or path in self._force_added_paths
        return is_tracked or not is_under_any_prefix(path, self._excluded_paths)

    def _find_excluded_paths(self, paths: list[str]) -> set[str]:
        """Return the `paths` that are untracked in the base or that git ignores."""
        untracked, preexisting = set(self.base.untracked_paths), self.base.preexisting_paths
        excluded = {path for path in paths if is_under_any_prefix(path, untracked)}
        if new_paths := [path for path in paths if not is_under_any_prefix(path, preexisting)]:
            try:
                excluded.update(self._filter_ignored_paths(new_paths))
            except SpeculateError as error:  # git rejects a path beyond a former symlink
                logger.debug("downloading the ignored files of %s too: %s", self.name, error)
        return excluded

    def _filter_ignored_paths(self, paths: list[str]) -> list[str]:
        # Git reads from the index each .gitignore that it cannot open, even a deleted one.
        index_path = self.scratch_directory / "rules-index"
        shutil.copyfile(self.base.skip_worktree_index, index_path)
        git = self.config.repo.create_hardened_git(self.directory, index_path)
        prefixes = {*iter_path_prefixes(path) for path in paths}
        ignore_files = [".gitignore", *(f"{prefix}/.gitignore" for prefix in prefixes)]
        changed = [path for path in ignore_files if os.path.lexists(self.directory / path)]
        update_index(git, "--force-remove", changed)
        return filter_ignored_paths(git, paths)


def _find_large_paths(sizes: Mapping[str, int]) -> list[str]:
    """Return the files and directories whose download cost exceeds `_LARGE_PATH_BYTES`."""
    costs: Counter[str] = Counter()
    for path, size in sizes.items():
        for prefix in iter_path_prefixes(path):
            costs[prefix] += size + _FILE_OVERHEAD_BYTES
    return [path for path, cost in costs.items() if cost > _LARGE_PATH_BYTES]
