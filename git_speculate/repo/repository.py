"""The user's repository, as seen from one of its checkouts."""

import os
import re
from functools import cached_property
from pathlib import Path

from git_speculate.repo.git import Git
from git_speculate.util.errors import SpeculateError

_MIN_GIT_VERSION = (2, 38)
_FALLBACK_IDENTITY = "git-speculate <git-speculate@localhost>"

# LFS is an installed program. Any other filter could be a script among a candidate's files.
_FILTER_KEY_PATTERN = re.compile(r"filter\.(?!lfs\.[a-z]+$).+\.(clean|smudge|process|required)")
_HARDENED_CONFIG = (
    "core.fsmonitor=false",
    "submodule.recurse=false",
    # An object is on disk before a ref points to it.
    "core.fsync=loose-object",
    "core.fsyncMethod=batch",
    # The index must describe every file, and be readable by an older git in a sandbox.
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "core.ignoreStat=false",
    "core.safecrlf=false",
    "index.sparse=false",
    "index.skipHash=false",
)


class Repository:
    """The checkout that contains `path`, and its git directory."""

    def __init__(self, path: str | os.PathLike[str] = ".") -> None:
        git_dir, common_dir, object_format, root = _discover_repository(Path(path))
        self.root = Path(root)
        self.git_dir = Path(git_dir)  # this checkout's own
        self.common_dir = Path(common_dir)  # shared by all its worktrees
        self.object_format = object_format
        self.is_reftable = (self.common_dir / "reftable").is_dir()
        # Nothing that a clone, a fetch or a merge can write is kept here.
        self.local_dir = self.common_dir / "outpost"

    @cached_property
    def git(self) -> Git:
        """Git for the user's checkout. For a candidate's files, use `create_hardened_git`."""
        return Git(self.root).without_hooks(self.config)

    @cached_property
    def config(self) -> dict[str, str]:
        return Git(self.root).read_config()

    def is_config_enabled(self, key: str) -> bool:
        """Return whether the boolean setting `key` is present and true."""
        return self.config.get(key, "").lower() not in ("", "0", "false", "no", "off")

    @cached_property
    def git_version(self) -> tuple[int, ...]:
        major, minor, *_ = re.findall(r"\d+", self.git.read_text("version"))
        return int(major), int(minor)

    @cached_property
    def committer_identity(self) -> str:
        """`Name <email>`, for the commits that are created on the user's behalf."""
        process = self.git.run("var", "GIT_COMMITTER_IDENT", allowed_statuses=(0, 128))
        return process.stdout.decode(errors="replace").rsplit(" ", 2)[0] or _FALLBACK_IDENTITY

    @property
    def committer_name_and_email(self) -> tuple[str, str]:
        name, _, email = self.committer_identity.removesuffix(">").partition(" <")
        return name, email

    @property
    def lfs_objects_dir(self) -> Path:
        return self.common_dir / self.config.get("lfs.storage", "lfs") / "objects"

    def get_head_commit(self) -> str:
        """Return the commit that a race starts from. Raise if no race can start here."""
        if self.git_version < _MIN_GIT_VERSION:
            message = "this needs git 2.38 or newer, for `git merge-tree --write-tree`; upgrade git"
        elif commit := self.resolve_commit("HEAD"):
            return commit
        else:
            message = "this branch has no commit to start from; make one with `git commit`"
        raise SpeculateError("repository", message)

    def resolve_commit(self, revision: str) -> str | None:
        """Return the id of the commit that `revision` names, or None."""
        options = ("--quiet", "--verify", "--end-of-options")
        return self.git.try_read_text("rev-parse", *options, f"{revision}^{{commit}}")

    def resolve_tree(self, commit: str) -> str:
        return self.git.read_text("rev-parse", f"{commit}^{{tree}}")

    def is_ancestor(self, ancestor: str, commit: str) -> bool:
        """Return whether `ancestor` is `commit` or one of its ancestors."""
        return self.git.try_read_text("merge-base", "--is-ancestor", ancestor, commit) is not None

    def list_refs(self, *patterns: str) -> dict[str, str]:
        """Return the object id of each ref that matches `patterns`, by its full name."""
        lines = self.git.read_lines("for-each-ref", "--format=%(refname) %(objectname)", *patterns)
        return dict(line.split(" ") for line in lines)

    def list_worktrees(self) -> dict[Path, str | None]:
        """Return the path of every worktree, with the ref that its HEAD points to."""
        worktrees: dict[Path, str | None] = {}
        for record in self.git.read_records("worktree", "list", "--porcelain", "-z"):
            label, _, value = record.partition(" ")
            if label == "worktree":
                checkout = Path(value)
                worktrees[checkout] = None
            elif label == "branch":
                worktrees[checkout] = value
        return worktrees

    def create_hardened_git(
        self, work_tree: Path, index_path: Path | None = None, git_dir: Path | None = None
    ) -> Git:
        """Return a Git for `work_tree`, which a sandbox may have written.

        Git runs hooks, monitors and filters inside `work_tree`, where even the user's own
        `./script` or `python -m tool` would be the sandbox's. So all except LFS are disabled.
        """
        git = Git(work_tree, (f"--git-dir={git_dir or self.git_dir}", f"--work-tree={work_tree}"))
        keys = self.config.keys()
        if git_dir and self._may_have_other_config(git_dir):
            keys = git._replace(cwd=self.root).read_config().keys()
        if index_path:
            git = git.with_env(GIT_INDEX_FILE=str(index_path))
        git = git.without_hooks(keys).with_empty_config(filter(_FILTER_KEY_PATTERN.fullmatch, keys))
        return git.with_config(*_HARDENED_CONFIG)

    def _may_have_other_config(self, git_dir: Path) -> bool:
        """Return whether `git_dir` is a submodule's, or may match other `includeIf` conditions."""
        is_worktree = git_dir.parent == self.common_dir / "worktrees"
        return not is_worktree or any(key.startswith("includeif.") for key in self.config)


def _discover_repository(path: Path) -> list[str]:
    queries = ("--git-dir", "--git-common-dir", "--show-object-format", "--show-toplevel")
    git = Git(path)
    process = git.run("rev-parse", "--path-format=absolute", *queries, allowed_statuses=(0, 128))
    values = os.fsdecode(process.stdout).split("\n")[:-1]
    if process.returncode and values:  # only --show-toplevel failed
        message = f"{values[0]} is bare or has no files here; run this in a checkout of it"
    elif process.returncode:
        message = process.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
        if "safe.directory" not in message:  # for which git gives the fix
            message += "; run this inside your project, or `git init` one"
    elif len(values) != len(queries):
        message = "this needs git 2.38 or newer, and a checkout with no line break in its path"
    else:
        return values
    raise SpeculateError("repository", message)
