"""A sandbox's git directory and submodules: an ordinary clone's content, with no credential."""

import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

lazy from dulwich.config import ConfigFile

from git_speculate.repo.changes import GITLINK_MODE
from git_speculate.repo.git import Git, encode_lines
from git_speculate.repo.object_cache import (
    ObjectSource,
    add_commit_to_object_view,
    populate_object_view,
)
from git_speculate.repo.repository import Repository

_RACE_BRANCH_PATTERN = re.compile(r"refs/heads/outpost/|refs/remotes/(.+/)?outpost/speculation/")
_STABLE_REF_PATTERN = re.compile(r"refs/tags/.*|refs/remotes/[^/]+/(HEAD|main|master)")
# These decide what the files look like or what a command prints, and none names a program.
_COPIED_KEY_PATTERN = re.compile(
    r"""core\.(autocrlf|eol|filemode|symlinks|ignorecase|precomposeunicode|abbrev|quotepath)
      | init\.defaultbranch | remote\..+\.fetch | branch\..+\.merge | submodule\..+\.active""",
    re.VERBOSE,
)
_URL_KEY_PATTERN = re.compile(r"(remote|submodule)\..+\.url|branch\..+\.remote")
_URL_PATTERN = re.compile(
    r"(?P<scheme>[\w+.:-]+://)(?:(?P<user>[^/]*)@)?(?P<location>[^@?#]*)([?#].*)?"
)
_FIXED_CONFIG = frozendict(
    {
        "core.repositoryformatversion": "0",
        "core.bare": "false",
        "core.logallrefupdates": "true",
        "gc.auto": "0",
        "maintenance.auto": "false",
    }
)


class Submodule(NamedTuple):
    """A submodule, as one commit of the top repository has it."""

    path: str  # from the top of the checkout
    commit: str
    git_dir: Path | None  # the user's, or None where no local repository has the commit
    relative_git_dir: str  # where a clone keeps its git directory, from the top one


def find_submodules(repo: Repository, commit: str) -> list[Submodule]:
    """Return every submodule of `commit`, each before those nested in it."""
    top = Submodule("", commit, repo.git_dir, "")
    return list(_iter_submodules(repo, [repo.git_dir, repo.common_dir], top))


def checkout_submodule(
    repo: Repository, submodule: Submodule, work_tree: Path, index_directory: Path
) -> list[str]:
    """Check out `submodule` in `work_tree`, with an index in `index_directory`. List its files."""
    if not submodule.git_dir:
        return []
    directory = work_tree / submodule.path
    directory.mkdir(parents=True, exist_ok=True)
    index = get_submodule_index_path(submodule, index_directory)
    index.parent.mkdir(exist_ok=True)
    index.unlink(missing_ok=True)
    git = repo.create_hardened_git(directory, index, submodule.git_dir)
    git.run("read-tree", "--reset", "-u", submodule.commit)
    paths = git.read_records("ls-files", "-z")
    # This path resolves only in a sandbox, where `work_tree` has a .git directory.
    module_dir = os.path.relpath(work_tree / ".git" / submodule.relative_git_dir, directory)
    (directory / ".git").write_bytes(encode_lines([f"gitdir: {module_dir}"]))
    return [f"{submodule.path}/{path}" for path in paths]


def get_submodule_index_path(submodule: Submodule, index_directory: Path) -> Path:
    return index_directory / hashlib.sha256(os.fsencode(submodule.path)).hexdigest()


class CloneBuilder:
    """The user's repository or one of its submodules, as it is when a race starts at `commit`."""

    def __init__(self, repo: Repository, commit: str, submodule_dir: Path | None = None) -> None:
        self._repo = repo
        self._commit = commit
        if submodule_dir is None:
            self._git = repo.git
            self._config = repo.config
            self._common_dir = repo.common_dir
            self._object_format = repo.object_format
        else:
            self._git = _create_git_for_git_dir(repo, submodule_dir)
            self._config = self._git.read_config()
            query = ("rev-parse", "--path-format=absolute", "--git-common-dir")
            self._common_dir = Path(self._git.read_text(*query))
            self._object_format = self._config.get("extensions.objectformat", "sha1")

    def link_reachable_objects(self, view_directory: Path) -> None:
        """Populate objects/ in `view_directory`, and lfs/, which git-lfs finds next to it."""
        stable_tips, remote_tips, local_tips = [], [], []
        for ref, (oid, _) in self._refs.items():
            if _STABLE_REF_PATTERN.fullmatch(ref):
                stable_tips.append(oid)
            elif ref.startswith("refs/remotes/"):
                remote_tips.append(oid)
            else:
                local_tips.append(oid)
        tip_groups = [stable_tips, remote_tips, local_tips]
        populate_object_view(self._object_source, tip_groups, self._commit, view_directory)

    def add_commit_objects(self, commit: str, view_directory: Path) -> None:
        """Add a candidate's `commit` to `view_directory`, which no other candidate may read."""
        if commit != self._commit:
            add_commit_to_object_view(self._object_source, commit, self._commit, view_directory)

    def write_git_dir(
        self,
        git_dir: Path,
        alternates: list[str],
        *,
        extra_config: Mapping[str, str] = frozendict(),
        extra_excludes: bytes = b"",
    ) -> None:
        """Create `git_dir`, except for its HEAD and index.

        `alternates` are object directories, by their paths in the sandbox. `extra_config` and
        `extra_excludes` are added to the user's.
        """
        contents = {
            **self._common_files,
            "config": _format_config({**self._sanitized_config, **extra_config}),
            "objects/info/alternates": encode_lines(alternates),
            "info/exclude": self._excludes + extra_excludes,
        }
        for directory in ("hooks", "refs/heads", "refs/tags", "objects/pack"):
            (git_dir / directory).mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (git_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (git_dir / name).write_bytes(content)

    def build_upstream_config(self, branch: str) -> dict[str, str]:
        """Return the settings that give `branch` the upstream of the user's current branch."""
        config = self._sanitized_config
        if not any(key.startswith("branch.") for key in config):
            return {}
        keys = {name: f"branch.{self._current_branch}.{name}" for name in ("remote", "merge")}
        section = f"branch.{branch}"
        return {f"{section}.{name}": config[key] for name, key in keys.items() if key in config}

    @cached_property
    def packed_refs(self) -> bytes:
        lines = [f"{oid} {ref}" for ref, (oid, target) in self._refs.items() if not target]
        return encode_lines(["# pack-refs with: sorted ", *lines])

    @cached_property
    def _current_branch(self) -> str:
        head = self._git.try_read_text("symbolic-ref", "--quiet", "HEAD") or ""
        return head.removeprefix("refs/heads/")

    @cached_property
    def _object_source(self) -> ObjectSource:
        lfs_dir = self._common_dir / self._config.get("lfs.storage", "lfs") / "objects"
        is_partial = any(key.endswith((".promisor", ".partialclone")) for key in self._config)
        return ObjectSource(self._git, self._common_dir, self._object_format, lfs_dir, is_partial)

    @cached_property
    def _refs(self) -> dict[str, tuple[str, str]]:
        """The object id of each of the user's refs, and its target if it is symbolic."""
        query = ("for-each-ref", "--format=%(refname) %(objectname) %(symref)")
        refs = {}
        for line in self._git.read_lines(*query, "refs/heads", "refs/remotes", "refs/tags"):
            ref, oid, target = line.split(" ")
            if not any(map(_RACE_BRANCH_PATTERN.match, (ref, target))):
                refs[ref] = oid, target
        return refs

    @cached_property
    def _common_files(self) -> dict[str, bytes]:
        contents = {"packed-refs": self.packed_refs}
        for ref, (_, target) in self._refs.items():
            if target:
                contents[ref] = os.fsencode(f"ref: {target}\n")
        for name in ("shallow", "info/attributes"):
            if (self._common_dir / name).is_file():
                contents[name] = (self._common_dir / name).read_bytes()
        return contents

    @cached_property
    def _excludes(self) -> bytes:
        default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
        personal = Path(self._config.get("core.excludesfile", default)).expanduser()
        sources = (self._repo.root / personal, self._common_dir / "info/exclude")
        return b"".join(source.read_bytes() + b"\n" for source in sources if source.is_file())

    @cached_property
    def _sanitized_config(self) -> dict[str, str]:
        """The user's settings that are known to be harmless, and the fixed ones."""
        settings = dict(_FIXED_CONFIG)
        for key, value in self._config.items():
            if _COPIED_KEY_PATTERN.fullmatch(key):
                settings[key] = value
            elif _URL_KEY_PATTERN.fullmatch(key):
                settings[key] = strip_remote_credentials(value)
            if re.fullmatch(r"remote\..+\.url", key):
                # Without a sandbox, a push to a path or over ssh would succeed.
                settings[key.removesuffix("url") + "pushurl"] = "no-push-from-a-race"

        settings["user.name"], settings["user.email"] = self._repo.committer_name_and_email
        if self._object_format != "sha1":
            settings["core.repositoryformatversion"] = "1"
            settings["extensions.objectformat"] = self._object_format
        if any(key.startswith("filter.lfs.") for key in self._repo.config):
            settings["filter.lfs.clean"] = "git-lfs clean -- %f"
            settings["filter.lfs.smudge"] = "git-lfs smudge -- %f"
        # A URL can be used as a remote's name, and git then keeps settings under it.
        return {key: value for key, value in settings.items() if "://" not in key}


def strip_remote_credentials(url: str) -> str:
    """Return `url` without its password, token and query. An ssh login name is kept."""
    if url.startswith("ext::"):  # a command line, which could hold anything
        return "withheld"
    if "://" not in url:
        return re.sub(r"^([^/@:]*):[^/@]*@", r"\1@", url)
    match = _URL_PATTERN.fullmatch(url)
    if match is None:  # an @ in its path could end a password that has a slash
        return "withheld"
    has_login = match["user"] and "ssh" in match["scheme"]
    login = match["user"].partition(":")[0] + "@" if has_login else ""
    return match["scheme"] + login + match["location"]


def _create_git_for_git_dir(repo: Repository, git_dir: Path) -> Git:
    """Return a Git that reads `git_dir`, whose work tree `submodule deinit` may have removed."""
    return Git(repo.root, (f"--git-dir={git_dir}", f"--work-tree={repo.root}"))


def _iter_submodules(
    repo: Repository, git_dirs: list[Path], parent: Submodule
) -> Iterator[Submodule]:
    git = _create_git_for_git_dir(repo, git_dirs[0])
    for name, path in _read_gitmodules(git, parent.commit):
        entry = git.read_text("--literal-pathspecs", "ls-tree", parent.commit, "--", path)
        if not entry.startswith(GITLINK_MODE):
            continue
        oid = entry.split()[2]
        full_path = str(Path(parent.path, path))
        locations = [git_dir / "modules" / name for git_dir in git_dirs]
        locations.append(repo.root / full_path / ".git")
        git_dir = next((path for path in locations if _has_commit(repo, path, oid)), None)
        module_path = str(Path(parent.relative_git_dir, "modules", name))
        submodule = Submodule(full_path, oid, git_dir, module_path)
        yield submodule
        if git_dir:
            yield from _iter_submodules(repo, [git_dir], submodule)


def _read_gitmodules(git: Git, commit: str) -> Iterator[tuple[str, str]]:
    """Yield the names and paths in `commit`'s .gitmodules, except for path traversals."""
    query = ("--blob", f"{commit}:.gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    for record in git.read_records("config", "-z", *query, allowed_statuses=(0, 1, 128)):
        key, _, path = record.partition("\n")
        name = key.removeprefix("submodule.").removesuffix(".path")
        if {"", ".", ".."}.isdisjoint(f"{name}/{path}".split("/")):
            yield name, path


def _has_commit(repo: Repository, git_dir: Path, commit: str) -> bool:
    if not git_dir.exists():
        return False
    git = _create_git_for_git_dir(repo, git_dir)
    return not git.run("cat-file", "-e", commit, allowed_statuses=(0, 1, 128)).returncode


def _format_config(settings: Mapping[str, str]) -> bytes:
    config = ConfigFile()
    for key, value in settings.items():
        section, _, rest = os.fsencode(key).partition(b".")
        subsection, _, name = rest.rpartition(b".")
        config.set((section, subsection) if subsection else (section,), name, os.fsencode(value))
    text = io.BytesIO()
    config.write_to_file(text)
    return text.getvalue()
