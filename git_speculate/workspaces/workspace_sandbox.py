"""The sandbox of a workspace: its configuration, mounts, environment and commands."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from git_speculate.config.options import Options
from git_speculate.repo.ignored_files import list_included_files
from git_speculate.repo.repository import Repository
from git_speculate.sandboxes.protocol import (
    AttachableSandbox,
    OutputCallback,
    Platform,
    Sandbox,
    SandboxSpec,
    ServingSandbox,
)
from git_speculate.util.cancellation import Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import has_no_symlink_parent
from git_speculate.util.mounts import SANDBOX_HOME, Mount
from git_speculate.workspaces.base import Base
from git_speculate.workspaces.git_directory import GitDirectoryFactory, MountTable
from git_speculate.workspaces.lending import DependencyLender
from git_speculate.workspaces.protocol import SandboxOpener, WorkspaceRole

_INTERNAL_SCRIPT_TIMEOUT_SECONDS = 600
_MAX_ERROR_OUTPUT_BYTES = 2000
_STAGING_MISSING_EXIT_STATUS = 97


@dataclass(frozen=True)
class WorkspaceConfig:
    """The settings that all workspaces of one race share."""

    repo: Repository
    options: Options
    race_id: str
    baseline: str
    scratch_directory: Path  # has a subdirectory for each workspace's HOME and git directory
    platform: Platform
    provider_name: str
    sandboxes: SandboxOpener
    env: Mapping[str, str]  # from --env
    mounts: list[Mount]  # from --mount

    @cached_property
    def git_directory_factory(self) -> GitDirectoryFactory:
        return GitDirectoryFactory(self.repo, self.baseline)

    @cached_property
    def lender(self) -> DependencyLender:
        return DependencyLender(self.repo, self.options, self.platform, self.baseline)

    @cached_property
    def included_paths(self) -> list[str]:
        """The ignored files that .worktreeinclude copies into every workspace."""
        return list_included_files(self.repo)

    @cached_property
    def mounted_paths(self) -> dict[str, Path]:
        """The source of each --mount inside the project, by the relative path of its target."""
        root = Path(self.platform.workdir or self.repo.root)
        mounts = [mount for mount in self.mounts if root in Path(mount.target).parents]
        return {str(Path(mount.target).relative_to(root)): mount.source for mount in mounts}

    @cached_property
    def mounted_or_lent_paths(self) -> set[str]:
        """The mount points and lent directories. Writes there are not a candidate's work."""
        directories = {path for path in self.lender.lent_paths if (self.repo.root / path).is_dir()}
        return directories | self.mounted_paths.keys()


class WorkspaceSandbox:
    """A `SandboxShell` on the project's files. It starts with its first command, or with `open`."""

    def __init__(
        self, config: WorkspaceConfig, base: Base, role: WorkspaceRole, role_name: str
    ) -> None:
        self.config = config
        self.base = base
        self.role = role
        self.name = config.sandboxes.get_sandbox_name(role_name)
        self.scratch_directory = config.scratch_directory / role_name
        self.git_dir = self.scratch_directory / "git"
        self.staging_directory = self.scratch_directory / "stage"  # files for the sandbox to copy
        self._sandbox_staging_path = ""
        self._env: dict[str, str] = {}
        self._spec: SandboxSpec | None = None
        self._sandbox: Sandbox | None = None

    def configure_mounts(
        self,
        tree_mount: Mount,
        home_mount: Mount,
        relocations: Mapping[Path, Path] = frozendict(),
        *,
        use_full_stat: bool = False,
    ) -> None:
        """Create the git directory, and determine the sandbox's mounts and environment.

        `relocations` maps each copied directory to its copy. For `use_full_stat`, see
        `GitDirectoryFactory.create_git_directory`.
        """
        config, base, role, tree = self.config, self.base, self.role, tree_mount.source
        table = MountTable(config.platform.workdir)
        workdir = table.add_mount(tree_mount, str(table.workdir))
        self.staging_directory.mkdir(parents=True)
        self._sandbox_staging_path = table.add_runtime_directory(self.staging_directory, "stage")
        excluded = [*base.untracked_paths, *config.included_paths, *config.mounted_paths]
        config.git_directory_factory.create_git_directory(
            self.git_dir, tree, table, base, role.branch, excluded, use_full_stat=use_full_stat
        )
        if use_full_stat and not tree_mount.lower:  # the index needs the inodes of the copy
            git = config.repo.create_hardened_git(tree, self.git_dir / "index")
            arguments = ("update-index", "-q", "--ignore-submodules", "--refresh")
            git.run(*arguments, allowed_statuses=(0, 1))
        for path, source in config.mounted_paths.items():
            _create_mount_point(tree / path, source)
        env = config.platform.env
        self._env = {
            **{name: _rewrite_path_list(value, relocations) for name, value in env.items()},
            **config.lender.offline_variables,
            "HOME": table.add_mount(home_mount, SANDBOX_HOME),
            "SPECULATE_RACE": config.race_id,
            "SPECULATE_KEY": role.key,
            "SPECULATE_ATTEMPT": str(role.attempt),
            "SPECULATE_BASELINE": config.baseline,
            **config.env,
        }
        is_setup = role.purpose == "setup"
        lent_mounts = config.lender.build_mounts(base, self.scratch_directory, for_setup=is_setup)
        # The lent mounts come first, since one can be a parent directory of the project.
        self._spec = SandboxSpec(self.name, workdir, [*lent_mounts, *table.mounts, *config.mounts])

    def open(self) -> Sandbox:
        assert self._spec
        if self._sandbox is None:
            self._sandbox = self.config.sandboxes.open_sandbox(self._spec, self.role)
            self._env |= self.config.sandboxes.get_network_variables(self.name)
        return self._sandbox

    def close(self) -> bool:
        return self._close_sandbox()

    def run(
        self,
        command: str,
        *,
        stdin: str,
        env: Mapping[str, str],
        on_output: OutputCallback,
        stop: Callable[[], bool],
    ) -> int | None:
        sandbox = self.open()
        env = {**self._env, **env}
        status = sandbox.run(command, stdin=stdin, env=env, on_output=on_output, stop=stop)
        # A fresh validation follows an agent's success on the same base, and verifies it.
        is_validated = self.role.purpose == "agent" and self.config.options.uses_fresh_validation
        is_verified_later = is_validated and status == 0
        if self.role.purpose != "setup" and status is not None and not is_verified_later:
            self.base.verify_integrity()
        return status

    def run_internal_script(self, script: str, on_output: OutputCallback | None = None) -> None:
        _check_script_status(*self._run_script(script, on_output))

    def run_with_staged_files(self, staged_directory: Path, script: str) -> None:
        """Run `script` with $staged set to `staged_directory`, a new one in `staging_directory`."""
        env = {"staged": f"{self._sandbox_staging_path}/{staged_directory.name}"}
        script = f'test -d "$staged" || exit {_STAGING_MISSING_EXIT_STATUS}\n{script}'
        status, output = self._run_script(script, env=env)
        if status == _STAGING_MISSING_EXIT_STATUS:
            # This provider copies mounts in only at `open`. It has copied all writes back, so a
            # new sandbox continues from the same state.
            if not self._close_sandbox():
                message = f"the sandbox {self.name} did not close; raise --cleanup-timeout"
                raise SpeculateError("sandbox", message)
            status, output = self._run_script(script, env=env)
        _check_script_status(status, output)

    def start_services(self, stop: Callable[[], bool]) -> None:
        if not isinstance(sandbox := self.open(), ServingSandbox):
            raise SpeculateError("usage", "this provider cannot run services; drop --service")
        for command in self.config.options.services:
            sandbox.start_service(command, env=self._env, stop=stop)

    def stop_services(self) -> bytes:
        return self._sandbox.stop_services() if isinstance(self._sandbox, ServingSandbox) else b""

    def attach(self, command: str) -> int:
        if not isinstance(sandbox := self.open(), AttachableSandbox):
            raise SpeculateError("usage", "this provider cannot run a command on your terminal")
        return sandbox.attach(command, env=self._env)

    def _close_sandbox(self) -> bool:
        self._sandbox = None
        return self.config.sandboxes.close_sandbox(self.name)

    def _run_script(
        self,
        script: str,
        on_output: OutputCallback | None = None,
        env: Mapping[str, str] = frozendict(),
    ) -> tuple[int | None, bytes]:
        """Return the exit status of `script` and, without `on_output`, the start of its output."""
        output = bytearray()

        def collect_output(_: object, data: bytes) -> None:
            output.extend(data[: _MAX_ERROR_OUTPUT_BYTES - len(output)])

        status = self.open().run(
            "sh -s",
            # The system's programs take precedence over those that the workspace puts on PATH.
            stdin=f"PATH={os.defpath}:$PATH\n{script}\n",
            env={**self._env, **env},
            on_output=on_output or collect_output,
            stop=Deadline(_INTERNAL_SCRIPT_TIMEOUT_SECONDS).has_expired,
        )
        return status, bytes(output)


def _check_script_status(exit_status: int | None, output: bytes) -> None:
    cause = output.decode(errors="replace").strip() or f"exit status {exit_status}"
    if exit_status is None:
        cause = f"it took more than {_INTERNAL_SCRIPT_TIMEOUT_SECONDS}s; lower --concurrency"
    if exit_status != 0:
        raise SpeculateError("io", f"cannot prepare the sandbox's files: {cause}")


def _create_mount_point(path: Path, source: Path) -> None:
    """Create `path`, which a rootless runtime would create as one of the user's subordinate ids."""
    if has_no_symlink_parent(path) and not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            path.mkdir()
        else:
            path.touch()


def _rewrite_path_list(value: str, relocations: Mapping[Path, Path]) -> str:
    """Apply `relocations` to each entry of `value`, a list such as PATH."""

    def rewrite_entry(entry: str) -> str:
        for old_path, new_path in relocations.items():
            if Path(entry).is_relative_to(old_path):
                return str(new_path) + entry.removeprefix(str(old_path))
        return entry

    return os.pathsep.join(map(rewrite_entry, value.split(os.pathsep)))
