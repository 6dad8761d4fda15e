"""The private git directory that a sandbox gets instead of the user's.

It is mounted at `.git`, and looks like that of an ordinary clone. Its objects come from two
read-only alternates: one shared by the race, and one with the commits exported to this workspace.
"""

import os
import re
import shutil
import threading
from copy import replace
from pathlib import Path

from git_speculate.repo.clone import (
    CloneBuilder,
    Submodule,
    find_submodules,
    get_submodule_index_path,
)
from git_speculate.repo.git import encode_lines
from git_speculate.repo.quarantine import INITIAL_REFS_FILE
from git_speculate.repo.repository import Repository
from git_speculate.util.files import resolve_git_dir
from git_speculate.util.mounts import Mount
from git_speculate.workspaces.base import Base

# These keep an index valid for copied files, whose inodes and change times differ. The cost is
# that git misses a file that is replaced by one with the same size and modification time.
_MINIMAL_STAT_CONFIG = frozendict({"core.checkstat": "minimal", "core.trustctime": "false"})


class MountTable:
    """The mounts of one sandbox. If `workdir` is None, its commands use the host's paths."""

    def __init__(self, workdir: str | None) -> None:
        self.workdir = workdir
        self.mounts: list[Mount] = []

    def add_mount(self, mount: Mount, target: str) -> str:
        """Add `mount` at `target`, and return the path at which commands find it."""
        self.mounts.append(replace(mount, target=target))
        return target if self.workdir else str(mount.source)

    def add_runtime_directory(self, source: Path, name: str) -> str:
        """Add `source` read-only as /run/speculate/`name`, and return the path for commands."""
        return self.add_mount(Mount(source, ""), f"/run/speculate/{name}")


class GitDirectoryFactory:
    """The source of one race's private git directories. Thread-safe."""

    def __init__(self, repo: Repository, baseline: str) -> None:
        self._repo = repo
        self._baseline = baseline
        self._clone = CloneBuilder(repo, baseline)
        self._submodule_clones: dict[Submodule, CloneBuilder] = {}
        self._shared_directory: Path | None = None
        self._shared_directory_lock = threading.Lock()

    def create_git_directory(
        self,
        git_dir: Path,
        tree_directory: Path,
        mount_table: MountTable,
        base: Base,
        branch: str,
        excluded_paths: list[str],
        *,
        use_full_stat: bool,
    ) -> None:
        """Create `git_dir` for `tree_directory`, on `branch` at the baseline, and mount it.

        `git_dir` is in the workspace's scratch directory. Git ignores `excluded_paths`. With
        `use_full_stat` it detects every change, provided that the index has the files' own inodes.
        """
        with self._shared_directory_lock:
            if not self._shared_directory:
                self._shared_directory = self._link_shared_objects(git_dir.parents[1], base)
        git_dir.with_name("supplied").joinpath("objects/pack").mkdir(parents=True)
        shared = mount_table.add_runtime_directory(self._shared_directory, "shared")
        supplied = mount_table.add_runtime_directory(git_dir.with_name("supplied"), "supplied")
        config = self._clone.build_upstream_config(branch)
        self._clone.write_git_dir(
            git_dir,
            [f"{shared}/objects", f"{supplied}/objects"],
            extra_config=config if use_full_stat else {**config, **_MINIMAL_STAT_CONFIG},
            extra_excludes=_format_exclude_patterns(excluded_paths),
        )
        self._write_head_and_index(git_dir, base, branch)
        git_dir.with_name(INITIAL_REFS_FILE).write_bytes(self._clone.packed_refs)

        for submodule, clone in self._submodule_clones.items():
            module_git_dir = git_dir / submodule.relative_git_dir
            alternates = [f"{shared}/{submodule.relative_git_dir}/objects"]
            worktree = f"{mount_table.workdir or tree_directory}/{submodule.path}"
            config = {"core.worktree": worktree, **_MINIMAL_STAT_CONFIG}
            clone.write_git_dir(module_git_dir, alternates, extra_config=config)
            (module_git_dir / "HEAD").write_text(f"{submodule.commit}\n")
            index_path = get_submodule_index_path(submodule, base.submodule_index_directory)
            shutil.copyfile(index_path, module_git_dir / "index")

        if mount_table.workdir:
            self._create_git_mount_point(tree_directory / ".git")
            mount_table.add_mount(Mount(git_dir, "", writable=True), f"{mount_table.workdir}/.git")
        else:
            (tree_directory / ".git").unlink(missing_ok=True)
            (tree_directory / ".git").symlink_to(git_dir)

    def export_commit(self, git_dir: Path, commit: str) -> None:
        """Make `commit`, from the user's repository, readable in `git_dir`."""
        self._clone.add_commit_objects(commit, git_dir.with_name("supplied"))

    def _link_shared_objects(self, parent_directory: Path, base: Base) -> Path:
        """Return a new directory with the baseline's objects and those of its submodules."""
        # The name is unique: a dead coordinator's directory can have objects that the user dropped.
        directory = parent_directory / f"_objects-{os.urandom(4).hex()}"
        self._clone.link_reachable_objects(directory)
        if base.manifest.submodules:
            for submodule in find_submodules(self._repo, self._baseline):
                if submodule.git_dir:
                    clone = CloneBuilder(self._repo, submodule.commit, submodule.git_dir)
                    clone.link_reachable_objects(directory / submodule.relative_git_dir)
                    self._submodule_clones[submodule] = clone
        return directory

    def _write_head_and_index(self, git_dir: Path, base: Base, branch: str) -> None:
        write_branch_ref(git_dir, branch, self._baseline)
        (git_dir / "HEAD").write_text(f"ref: refs/heads/{branch}\n")
        # The copy has the current time, from which git determines the racily clean entries.
        shutil.copyfile(base.index_path, git_dir / "index")
        if base.manifest.modified:  # `git commit -a` must not include setup's changes
            git = self._repo.create_hardened_git(base.tree_directory, git_dir / "index")
            git.run_on_paths("update-index", "--assume-unchanged", paths=base.manifest.modified)

    def _create_git_mount_point(self, dot_git: Path) -> None:
        """Make `dot_git` a directory. The mount on it stops the sandbox reading or replacing it.

        In an attempt's worktree `dot_git` is a gitfile. A copy of the git directory that it names
        replaces it, so that git on the host still works there.
        """
        if not dot_git.is_file():
            dot_git.mkdir(exist_ok=True)
            return
        worktree_git_dir = resolve_git_dir(dot_git.parent)
        assert worktree_git_dir
        dot_git.unlink()
        dot_git.mkdir()
        (dot_git / "commondir").write_bytes(encode_lines([str(self._repo.common_dir)]))
        ignore = shutil.ignore_patterns("commondir", "gitdir", "locked")
        shutil.copytree(worktree_git_dir, dot_git, ignore=ignore, dirs_exist_ok=True)


def write_branch_ref(git_dir: Path, branch: str, commit: str) -> None:
    """Point `branch` to `commit`. This is safe only before a sandbox has had `git_dir`."""
    ref_path = git_dir / "refs/heads" / branch
    ref_path.parent.mkdir(parents=True, exist_ok=True)
    ref_path.write_text(f"{commit}\n")


def _format_exclude_patterns(paths: list[str]) -> bytes:
    """Return info/exclude lines that match exactly `paths`. No pattern can match a newline."""
    patterns = (re.sub(r"([\\*?\[ ])", r"\\\1", path) for path in paths if "\n" not in path)
    return encode_lines(f"/{pattern}" for pattern in patterns)
