"""The user's checkout, and its aliases: symlinks, other worktrees and editable installs."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from git_speculate.toolchains.directory_cache import list_directory_entries
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import resolve_git_dir

_EDITABLE_RECORD_PATTERN = re.compile(r".*\.(pth|egg-link)|(__editable__|_.*editable).*\.py")
# A whole line, as in a .pth file, or a quoted string, as in an import hook.
_ABSOLUTE_PATH_PATTERN = re.compile(r"""(?m)^/[^\n]+|(?<=')/[^'\n]+(?=')|(?<=")/[^"\n]+(?=")""")


class EditableInstall(NamedTuple):
    """A file in site-packages that adds other directories to Python's import path."""

    record_path: Path
    content: bytes  # with each alias of the checkout replaced by the checkout's own path
    external_paths: list[Path]  # the paths in it that are outside the checkout


class HostCheckout:
    """The checkout at `root`. A sandbox has a candidate's files at the same path."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def common_dir(self) -> Path:
        """The git directory that all worktrees share."""
        git_dir = self.root / ".git"
        with suppress(OSError):  # only a linked worktree has a commondir file
            if git_dir.is_file():
                git_dir = resolve_git_dir(self.root) or git_dir
                git_dir /= os.fsdecode((git_dir / "commondir").read_bytes()).rstrip("\n")
        return git_dir.resolve()

    @property
    def worktree_roots(self) -> set[Path]:
        """The roots of this checkout and of the main worktree."""
        return {self.root, self.common_dir.parent if self.common_dir.name == ".git" else self.root}

    def contains_path(self, path: Path) -> bool:
        return is_in_directory(path, self.root)

    def resolve_checkout_path(self, path: Path) -> Path | None:
        """Return this checkout's equivalent of `path`, if that resolves into any worktree."""
        real_path = Path(os.path.realpath(path))
        if self.contains_path(real_path):
            return real_path
        for root in (real_path, *real_path.parents):
            if os.path.lexists(root / ".git") and HostCheckout(root).common_dir == self.common_dir:
                return self.root / real_path.relative_to(root)
        return None

    def rewrite_path(self, path: str) -> str:
        """Return this checkout's equivalent of an absolute `path`, or else `path`."""
        return str(self.resolve_checkout_path(Path(path)) or path) if os.path.isabs(path) else path

    def iter_editable_installs(self, site_packages: Path) -> Iterator[EditableInstall]:
        for entry in list_directory_entries(site_packages):
            is_record = _EDITABLE_RECORD_PATTERN.fullmatch(entry.name)
            if is_record and os.access(entry, os.R_OK) and entry.is_file(follow_symlinks=False):
                text = os.fsdecode(Path(entry).read_bytes())
                paths = map(Path, filter(os.path.exists, _ABSOLUTE_PATH_PATTERN.findall(text)))
                non_root_paths = [path for path in paths if path != path.parent]
                external = [path for path in non_root_paths if not self.resolve_checkout_path(path)]
                text = _ABSOLUTE_PATH_PATTERN.sub(lambda match: self.rewrite_path(match[0]), text)
                yield EditableInstall(Path(entry), os.fsencode(text), external)

    def iter_non_editable_installs(self, site_packages: Path) -> Iterator[Path]:
        """Yield the .dist-info of each package that `pip install .` copied from this checkout."""
        for record in site_packages.glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError):
                origin = json.loads(record.read_bytes())
                source = Path(unquote(origin["url"].removeprefix("file://")))
                if not origin["dir_info"].get("editable") and self.resolve_checkout_path(source):
                    yield record.parent


def resolve_lent_path(checkout: Path, configured_path: str | Path) -> Path:
    """Validate a --lend path, which can be relative to `checkout` or `~`, and make it absolute."""
    path = Path(os.path.normpath(checkout / os.path.expanduser(configured_path)))
    if not os.path.exists(path):
        raise SpeculateError("config", f"cannot lend {path}, which does not exist; correct `lend`")
    if Path.home().resolve().is_relative_to(path.resolve()) or path.resolve() == checkout:
        message = f"cannot lend {path}, which contains your private files"
        raise SpeculateError("config", f"{message}; lend only the subdirectories that are needed")
    return path


def format_unreachable_warning(source: str | Path, target: Path) -> str:
    hint = f"add `--lend {shlex.quote(str(target))}`, or mount it with --mount"
    return f"{source} refers to {target}, which is not mounted in the sandboxes; {hint}"


def is_in_directory(path: Path, directory: Path) -> bool:
    """Return `path.is_relative_to(directory)`, in a tenth of the time."""
    return f"{path}/".startswith(f"{directory}/".replace("//", "/"))
