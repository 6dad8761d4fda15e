"""Installation of the merge guard alongside the user's own hooks.

The guard's scripts are copied to .git/outpost/hooks. Each of git's hooks gets a short block,
between two marker comments, that calls them.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import msgspec

from git_speculate.repo.git import Git
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import remove_path

_BEGIN_MARKER = "# >>> git-speculate >>>"
_END_MARKER = "# <<< git-speculate <<<"
_GUARD_BLOCK_PATTERN = re.compile(f"{_BEGIN_MARKER}\n.*?{_END_MARKER}\n".encode(), re.DOTALL)

# These contain no absolute path, so they are harmless in a tracked or shared hooks directory.
# The first runs for every ref update, so it starts no process unless a merge is in progress. It
# then restores its standard input for the remainder of the hook.
_TRANSACTION_SNIPPET = """\
case $1:${GIT_REFLOG_ACTION+set} in prepared:set) case $(export -p) in *GITHEAD_*)
	speculate_hook=$(git rev-parse --git-common-dir)/outpost/hooks/reference-transaction
	speculate_input=$(cat)
	test ! -f "$speculate_hook" || echo "$speculate_input" | sh "$speculate_hook" "$1" || exit 1
	exec <<-SPECULATE
	$speculate_input
	SPECULATE
esac esac
"""
_PRE_MERGE_SNIPPET = """\
speculate_hook=$(git rev-parse --git-common-dir)/outpost/hooks/pre-merge-commit
test ! -f "$speculate_hook" || sh "$speculate_hook" || exit 1
"""
_HOOK_SNIPPETS = frozendict(
    {"reference-transaction": _TRANSACTION_SNIPPET, "pre-merge-commit": _PRE_MERGE_SNIPPET}
)
_SHEBANG = b"#!/bin/sh\n"
_SHELL_SHEBANG_PATTERN = re.compile(rb"#!.*[/ ](|ba|da|k|z)sh\b.*\n")
_BACKUP_SUFFIX = ".before-speculate"  # the suffix of a hook that ours replaced, and calls
_HOOK_MANAGER_SUFFIXES = (".legacy", ".old")  # by pre-commit, and by lefthook

_MIN_CONFIG_HOOKS_GIT_VERSION = (2, 54)
_CONFIG_SECTION = "hook.speculate"
# Git appends the hook's arguments to this. It does nothing if the hook file has the guard.
_CONFIG_COMMAND = f"""\
speculate () {{
case $(export -p) in *GITHEAD_*) ;; *) return 0 ;; esac
grep -qsF '{_BEGIN_MARKER}' "$(git rev-parse --git-path hooks)/reference-transaction" && return 0
{_TRANSACTION_SNIPPET}}}; speculate"""


class HookStatus(msgspec.Struct):
    """`installed` is true where a merge in this checkout is checked before it touches a file."""

    installed: bool
    directory: str
    hooks: dict[str, bool]


def get_guard_hook_status(repo: Repository) -> HookStatus:
    directory = _resolve_hooks_directory(repo.root)
    has_python = os.access(repo.config.get("outpost.python", ""), os.X_OK)
    has_program = has_python or shutil.which("git-speculate") is not None
    can_run = has_program and (repo.local_dir / "hooks").is_dir()
    hooks = {}
    for name in _HOOK_SNIPPETS:
        paths = (directory / name, directory / f"{name}.legacy")  # pre-commit calls the latter
        hooks[name] = can_run and any(map(_has_guard_block, paths))
    has_config_hook = f"{_CONFIG_SECTION}.command" in repo.config
    if has_config_hook and repo.git_version >= _MIN_CONFIG_HOOKS_GIT_VERSION:
        hooks["reference-transaction"] = can_run
    return HookStatus(hooks["reference-transaction"], str(directory), hooks)


def install_guard_hooks(repo: Repository) -> None:
    directories = _list_hooks_directories(repo)
    for directory in directories:
        if directory.exists() and not directory.is_dir():
            message = f"core.hooksPath is {directory}, which turns hooks off; unset it first"
            raise SpeculateError("repository", message)
    scripts = Path(__file__).parents[1] / "hooks"
    if not scripts.is_dir():  # in a source tree
        scripts = Path(__file__).parents[2] / "hooks"
    shutil.copytree(scripts, repo.local_dir / "hooks", dirs_exist_ok=True)
    _set_local_config(repo, "outpost.python", sys.executable)  # an IDE's PATH may have no Python
    for directory in directories:
        directory.mkdir(parents=True, exist_ok=True)
        for name, snippet in _HOOK_SNIPPETS.items():
            _add_guard_block(directory / name, snippet)

    # A worktree that is added later lacks a relative hooks directory, but shares the config.
    hooks_path = repo.config.get("core.hookspath")
    is_relative = hooks_path is not None and not os.path.isabs(os.path.expanduser(hooks_path))
    if is_relative and repo.git_version >= _MIN_CONFIG_HOOKS_GIT_VERSION:
        _set_local_config(repo, f"{_CONFIG_SECTION}.command", _CONFIG_COMMAND)
        _set_local_config(repo, f"{_CONFIG_SECTION}.event", "reference-transaction")


def uninstall_guard_hooks(repo: Repository) -> None:
    for directory in _list_hooks_directories(repo):
        for name in _HOOK_SNIPPETS:
            backup_path = directory / f"{name}{_BACKUP_SUFFIX}"
            for suffix in ("", *_HOOK_MANAGER_SUFFIXES):
                _remove_guard_block(directory / f"{name}{suffix}", backup_path)
    remove_path(repo.local_dir / "hooks")
    git = repo.git  # its nonzero statuses below mean that the setting is absent
    git.run("config", "--local", "--unset-all", "outpost.python", allowed_statuses=(0, 5))
    git.run("config", "--local", "--remove-section", _CONFIG_SECTION, allowed_statuses=(0, 128))


def _set_local_config(repo: Repository, key: str, value: str) -> None:
    repo.git.run("config", "--local", "--replace-all", key, value)


def _add_guard_block(hook_path: Path, snippet: str) -> None:
    backup_path = hook_path.with_name(hook_path.name + _BACKUP_SUFFIX)
    _remove_guard_block(hook_path, backup_path)
    text = hook_path.read_bytes() if hook_path.is_file() else b""
    shebang = _SHELL_SHEBANG_PATTERN.match(text)
    is_executable = os.access(hook_path, os.X_OK)

    # A hook manager's script depends on its own file name, so a shell script is edited in place.
    if shebang and is_executable and not hook_path.is_symlink():
        hook_path.write_bytes(shebang[0] + _format_guard_block(snippet) + text[shebang.end() :])
        return

    if os.path.lexists(hook_path):
        if os.path.lexists(backup_path):
            message = f"both {hook_path} and {backup_path} exist; remove the one you do not use"
            raise SpeculateError("repository", message)
        hook_path.rename(backup_path)
    if is_executable:
        snippet += f'exec "$(dirname "$0")/{backup_path.name}" "$@"\n'
    hook_path.write_bytes(_SHEBANG + _format_guard_block(snippet))
    hook_path.chmod(hook_path.stat().st_mode | 0o111)


def _remove_guard_block(hook_path: Path, backup_path: Path) -> None:
    """Restore `hook_path` to its state before installation: another script, or no file."""
    if not hook_path.is_file():
        return
    remainder, block_count = _GUARD_BLOCK_PATTERN.subn(b"", hook_path.read_bytes())
    if not block_count:
        return
    if remainder != _SHEBANG:
        hook_path.write_bytes(remainder)
    elif os.path.lexists(backup_path):
        backup_path.replace(hook_path)
    else:
        hook_path.unlink()


def _format_guard_block(snippet: str) -> bytes:
    return f"{_BEGIN_MARKER}\n{snippet}{_END_MARKER}\n".encode()


def _has_guard_block(hook_path: Path) -> bool:
    is_executable = hook_path.is_file() and os.access(hook_path, os.X_OK)
    return is_executable and bool(_GUARD_BLOCK_PATTERN.search(hook_path.read_bytes()))


def _resolve_hooks_directory(checkout: Path) -> Path:
    git = Git(checkout, keeps_hook_config=True)
    return Path(git.read_text("rev-parse", "--path-format=absolute", "--git-path", "hooks"))


def _list_hooks_directories(repo: Repository) -> set[Path]:
    """Return the hooks directory of each user worktree, since core.hooksPath may be relative."""
    # Candidates' worktrees are excluded: a symlink there could redirect the installation.
    gitdir_files = repo.common_dir.glob("worktrees/speculate.*/gitdir")
    excluded = {Path(os.fsdecode(file.read_bytes().strip())).parent for file in gitdir_files}
    checkouts = [path for path in repo.list_worktrees() if (path / ".git").exists()]
    return set(map(_resolve_hooks_directory, {*checkouts} - excluded | {repo.root}))
