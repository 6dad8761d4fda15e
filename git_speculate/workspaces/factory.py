"""The factory of a race's workspaces, which selects their kind for the platform."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from git_speculate.race.state import Attempt
from git_speculate.repo.changes import diff_trees
from git_speculate.repo.worktree import Worktree
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import remove_path
from git_speculate.util.logs import get_logger
from git_speculate.util.mounts import can_be_overlay_layer, is_overlay_supported
from git_speculate.util.text import format_list
from git_speculate.workspaces.base import Base
from git_speculate.workspaces.base_setup import acquire_base
from git_speculate.workspaces.mounted_workspace import (
    CopyWorkspace,
    HostWorkspace,
    MountedWorkspace,
    OverlayWorkspace,
)
from git_speculate.workspaces.protocol import SandboxShell, Workspace, WorkspaceRole
from git_speculate.workspaces.workspace_sandbox import WorkspaceConfig
lazy from git_speculate.workspaces.pod_workspace import PodWorkspace

logger = get_logger(__name__)

# Within these limits a copy is cheap, and gives the user a complete worktree during the race.
_MAX_COPIED_FILE_COUNT = 100
_MAX_COPIED_BYTES = 8 << 20  # including submodules


class WorkspaceFactory:
    """The source of workspaces on one base. Thread-safe after `prepare_base` returns."""

    def __init__(self, config: WorkspaceConfig) -> None:
        self._config = config
        self._base: Base | None = None
        self._workspace_counter = count(1)
        self._cleanup_executor = ThreadPoolExecutor(config.options.concurrency)
        self._cleanup_futures: list[Future[None]] = []
        self.is_layered = False  # whether the workspaces are overlays

    @property
    def is_prepared(self) -> bool:
        return self._base is not None

    @property
    def base(self) -> Base:
        assert self._base
        return self._base

    @property
    def included_paths(self) -> list[str]:
        return self._config.included_paths

    def prepare_base(
        self,
        worktrees_directory: Path,
        run_setup: Callable[[SandboxShell], None],
        check_cancelled: Callable[[], None],
        emit_message: Callable[[str], None],
    ) -> None:
        """Acquire the base, and select the workspace kind for attempts in `worktrees_directory`."""
        config = self._config
        config.scratch_directory.mkdir(parents=True, exist_ok=True)
        self._base = acquire_base(config, run_setup, check_cancelled, emit_message)
        self.is_layered, reason = self._select_layering(worktrees_directory)
        logger.debug("using %s workspaces: %s", "layered" if self.is_layered else "plain", reason)
        if directories := config.lender.lent_directories:
            names = [str(path).removeprefix(f"{config.repo.root}/") for path in directories]
            emit_message(f"lending {format_list(names)} to each candidate")

    def release_base(self) -> None:
        """Wait for the temporary workspaces' removal, then unlock the base in the cache."""
        try:
            while self._cleanup_futures:
                self._cleanup_futures.pop().result()
        finally:
            self._cleanup_executor.shutdown()
            if self._base:
                self._base.release_lock()
            self._base = None

    def create_attempt_workspace(self, attempt: Attempt, worktree: Worktree) -> Workspace:
        """Return an unopened workspace for `attempt`, whose files persist in `worktree`."""
        role = WorkspaceRole("agent", attempt.key, attempt.number, attempt.branch)
        return self._workspace_class(self._config, self.base, role, attempt.name, worktree.path)

    @contextmanager
    def open_temporary_workspace(self, role: WorkspaceRole, commit: str) -> Iterator[Workspace]:
        """Yield a workspace on `commit`, and remove it afterwards.

        If `needs_setup(commit)`, it lacks the outputs of `setup`, which the caller must run.
        """
        role_name = f"{role.key}.{role.attempt}.{role.purpose}{next(self._workspace_counter)}"
        workspace = self._workspace_class(self._config, self.base, role, role_name)
        needs_setup = self.needs_setup(commit)
        try:
            workspace.prepare_mounts(with_home=not needs_setup)
            workspace.checkout_initial_commit(commit, undo_setup=needs_setup)
            yield workspace
        finally:
            if role.purpose == "validation":  # the verdict does not wait for the removal
                future = self._cleanup_executor.submit(_remove_workspace, workspace)
                self._cleanup_futures.append(future)
            else:
                _remove_workspace(workspace)

    def needs_setup(self, commit: str) -> bool:
        """Return whether `commit` changes an input of `setup`, so the base's result is stale."""
        if not self._config.options.setup:
            return False
        changes = diff_trees(self._config.repo, self._config.baseline, commit)
        globs = self._config.options.parsed.setup_inputs
        return bool(changes if globs is None else globs.filter_paths(changes))

    @property
    def _workspace_class(self) -> type[MountedWorkspace]:
        if self._config.platform.remote:
            return PodWorkspace
        if self.is_layered:
            return OverlayWorkspace
        return CopyWorkspace if self._config.platform.workdir else HostWorkspace

    def _select_layering(self, worktrees_directory: Path) -> tuple[bool, str]:
        """Return whether to use overlays, and the reason for the log."""
        config, manifest = self._config, self.base.manifest
        requested = config.options.sandbox.workspace
        if config.platform.remote:
            return True, "the sandboxes are remote"
        if requested == "plain":
            return False, "--workspace plain"
        # Temporary workspaces are in the git directory, and attempts in the user's data directory.
        is_supported = (
            config.platform.layers
            and all(map(can_be_overlay_layer, (self.base.directory, config.scratch_directory)))
            and is_overlay_supported(worktrees_directory)
        )
        if not is_supported:
            reason = "overlays cannot work with this sandbox, or on the file system of the "
            reason += f"repository or of {worktrees_directory.parent}"
            if requested != "auto":
                raise SpeculateError("sandbox", f"{reason}; use --workspace auto")
            return False, reason
        if requested != "auto":
            return True, "--workspace layered"
        if config.options.setup or manifest.lent:
            return True, "the base has a setup or lent dependencies"
        is_large = manifest.file_count > _MAX_COPIED_FILE_COUNT or manifest.size > _MAX_COPIED_BYTES
        return is_large, f"the base has {manifest.file_count} files and {manifest.size} bytes"


def _remove_workspace(workspace: MountedWorkspace) -> None:
    if workspace.close():
        remove_path(workspace.scratch_directory)
