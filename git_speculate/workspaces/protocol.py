"""The workspace interfaces. tests/test_workspace_contract.py checks each implementation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from git_speculate.repo.import_limits import DEFAULT_LIMIT, ImportLimit
from git_speculate.sandboxes.protocol import OutputCallback, Sandbox, SandboxSpec

type WorkspacePurpose = Literal["setup", "baseline", "agent", "validation", "review"]


class WorkspaceRole(NamedTuple):
    """A workspace's purpose and owner. Its commands get `key` and `attempt` as variables."""

    purpose: WorkspacePurpose
    key: str
    attempt: int = 0  # 0 if it belongs to no attempt
    branch: str = "outpost/baseline"


class WorkspaceContents(NamedTuple):
    """The difference between a workspace's files and a commit."""

    tree: str | None  # the files as a git tree; None if they equal the commit's
    ignored_paths: Sequence[str] = ()  # new files that the tree omits, and nested repositories
    unsaved_paths: Sequence[str] = ()  # files that are too large or unreadable to be in the tree


class SandboxShell(Protocol):
    """A runner of commands, whose working directory is the project's root."""

    @property
    def name(self) -> str:
        """The name of its sandbox, which is unique on the machine."""

    def open(self) -> object:
        """Start the sandbox, unless it is running."""

    def run(
        self,
        command: str,
        *,
        stdin: str,
        env: Mapping[str, str],
        on_output: OutputCallback,
        stop: Callable[[], bool],
    ) -> int | None:
        """Run a shell command. Return its exit status, or None once `stop()` turns true."""

    def run_internal_script(self, script: str, on_output: OutputCallback | None = None) -> None:
        """Run one of git-speculate's own scripts, of any length. It cannot be cancelled."""


class Workspace(SandboxShell, Protocol):
    """A commit's files in a sandbox, with a private git directory.

        workspace.run("echo fixed >answer", ...)
        tree = workspace.write_tree(baseline).tree  # the host now has the files
        workspace.checkout_commit(create_commit(tree))
        workspace.close()

    The host never executes a file that the sandbox wrote, nor reads one as configuration.
    """

    def start_services(self, stop: Callable[[], bool]) -> None:
        """Start the race's services, and return once they are ready or `stop()` is true."""

    def stop_services(self) -> bytes:
        """Kill the services, and return their output."""

    def attach(self, command: str) -> int:
        """Run `command` on this process's standard streams, and return its exit status."""

    def import_head(self, known_commit: str) -> str | None:
        """Import and return the sandbox's HEAD, if a command has moved it from `known_commit`.

        A HEAD that names no commit counts as unmoved. Raise ImportLimitError if the new commits
        exceed the import limits.
        """

    def write_tree(
        self,
        commit: str,
        limit: ImportLimit = DEFAULT_LIMIT,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> WorkspaceContents:
        """Write the files to the repository as a tree, unless they equal those of `commit`."""

    def list_modified_submodule_files(self, commit: str) -> list[str]:
        """Return the modified files inside the submodules that `commit` still has."""

    def snapshot_tracked_files(self) -> None:
        """Record the tracked files, for `list_changes_since_snapshot`."""

    def list_changes_since_snapshot(self, commit: str) -> list[str]:
        """Return the files of `commit` that were removed or modified since the snapshot."""

    def checkout_commit(self, commit: str, *, tree_ish: str | None = None) -> None:
        """Set HEAD to `commit`, and all but the ignored files to `tree_ish` or else `commit`."""

    def close(self) -> bool:
        """Close the sandbox. Return whether it was removed within the cleanup timeout."""


class SandboxOpener(Protocol):
    """The opener of a race's sandboxes, which applies its policy and tracks the open ones."""

    def get_sandbox_name(self, role_name: str) -> str:
        """Return the machine-wide name of the sandbox that is `role_name` within the race."""

    def open_sandbox(self, spec: SandboxSpec, role: WorkspaceRole) -> Sandbox:
        """Return a sandbox that is ready to run commands."""

    def get_network_variables(self, name: str) -> Mapping[str, str]:
        """Return the variables that commands in the open sandbox `name` need for the network."""

    def close_sandbox(self, name: str) -> bool:
        """Close the sandbox `name`. Return whether it was removed within the cleanup timeout."""
