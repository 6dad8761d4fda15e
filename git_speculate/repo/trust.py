"""The files of a checkout that the user has read and approved.

A clone or a merged candidate can write any tracked file, so a file that widens a sandbox applies
only with the content that the user approved. Neither can write the record, in the git directory.
"""

import hashlib
from pathlib import Path

from git_speculate.repo.git import encode_lines
from git_speculate.repo.repository import Repository
from git_speculate.util.files import write_file_durably

PROJECT_CONFIG_FILE = "speculate.toml"
WORKTREE_INCLUDE_FILE = ".worktreeinclude"
_TRUST_RECORD_FILE = "outpost-trusted"


def approve_project_files(repo: Repository) -> list[str]:
    """Approve the current content of both files. Return the names of those that exist."""
    paths = (repo.root / WORKTREE_INCLUDE_FILE, repo.root / PROJECT_CONFIG_FILE)
    entries = {path.name: _format_trust_entry(path) for path in paths if path.is_file()}
    write_file_durably(repo.git_dir / _TRUST_RECORD_FILE, encode_lines(entries.values()))
    return list(entries)


def is_file_approved(repo: Repository, file_name: str) -> bool:
    record = repo.git_dir / _TRUST_RECORD_FILE
    entries = record.read_text().splitlines() if record.exists() else []
    return bool(entries) and _format_trust_entry(repo.root / file_name) in entries


def is_include_file_trusted(repo: Repository) -> bool:
    """Return whether .worktreeinclude exists, and is either approved or untracked."""
    include_file = repo.root / WORKTREE_INCLUDE_FILE
    if not include_file.is_file():
        return False
    if is_file_approved(repo, WORKTREE_INCLUDE_FILE):
        return True
    pathspec = f":(icase){WORKTREE_INCLUDE_FILE}"  # macOS ignores case
    is_tracked = repo.git.read_records("ls-files", "-z", "--with-tree=HEAD", pathspec)
    return not is_tracked and not include_file.is_symlink()  # a symlink's target may be tracked


def _format_trust_entry(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {path.name}"
