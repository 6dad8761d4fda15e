"""Detection of credentials and lent files in an attempt's work, to keep them out of shared refs.

All of an attempt's work gets a ref: under refs/outpost/ if it is known to hold neither, and
otherwise under refs/outpost-local/, which the refspec for sharing races does not match.
"""

import mmap
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from git_speculate.race.state import Attempt, Race
from git_speculate.repo.changes import has_added_secret
from git_speculate.repo.git import encode_lines
from git_speculate.repo.import_limits import MAX_IMPORTED_FILE_BYTES
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import format_attempt_ref
from git_speculate.util.files import compute_blob_id, is_readable_or_symlink
from git_speculate.util.redaction import MIN_SECRET_LENGTH, find_url_passwords

_MAX_LENT_FILE_BYTES = 1 << 20
_MAX_LENT_VALUE_COUNT = 2000  # each is searched for in all output
_MIN_LINE_LENGTH = 16
# A lookahead, so that it also matches inside another assignment's value. A .env parser would miss
# those, commented-out assignments, and JSON or YAML.
_ASSIGNMENT_PATTERN = re.compile(
    r"""(?<![\w.-])(?=([\w.-]+)["']?\s*[=:]\s*(?:"([^"]*)"|'([^']*)'|([^\s{\[/]\S*|/[^/]\S*)))"""
)
_INLINE_VALUE_END_PATTERN = re.compile(r"[,;}\]]")
_SECRET_NAME_PATTERN = re.compile(r"(?i)key|token|secret|pass|pwd|auth|credential|salt|private")


class AttemptSecrets(NamedTuple):
    """The values and files that an attempt received and that must not be shared."""

    values: Sequence[str] | None  # None where they are no longer known, as after a crash
    lent_paths: Sequence[str] = ()  # the files from .worktreeinclude


class AttemptRefWriter(NamedTuple):
    """A writer of one attempt's refs, which selects the shared or the local namespace."""

    object_store: ObjectStore
    race: Race
    attempt: Attempt
    secrets: AttemptSecrets

    def write_ref(self, name: str, oid: str) -> str:
        """Point the attempt's ref `name` at `oid`, and return its full name."""
        store = self.object_store
        shared_ref = format_attempt_ref(self.race.id, self.attempt, name)
        local_ref = format_attempt_ref(self.race.id, self.attempt, name, is_local=True)
        if self.secrets.values is None:  # only an earlier check can have cleared `oid`
            is_local = store.read_ref(shared_ref) != oid
        else:
            is_local = self._has_secret(name, oid, self.secrets.values)
        ref = local_ref if is_local else shared_ref
        store.set_ref_and_verify(ref, oid, self.race.baseline)
        if not is_local and (outdated_oid := store.read_ref(local_ref)):
            store.compare_and_swap_ref(local_ref, outdated_oid, None, "keep")
        return ref

    def _has_secret(self, name: str, oid: str, values: Sequence[str]) -> bool:
        repo, baseline = self.object_store.repo, self.race.baseline
        lent_paths = self.secrets.lent_paths
        if not values and not lent_paths:
            return False
        if any(_is_value_in_ref_name(name, value) for value in values):
            return True
        lines = repo.git.read_lines("rev-list", "--objects", oid, f"^{baseline}")
        paths_by_oid = dict(line.partition(" ")[::2] for line in lines)
        if not set(lent_paths).isdisjoint(paths_by_oid.values()):
            return True
        if any(blob in paths_by_oid for blob in _compute_blob_ids(repo, lent_paths)):
            return True
        matches = _find_values_in_objects(repo, list(paths_by_oid), values)
        return any(not _is_value_in_baseline(repo, baseline, value) for value in matches)


class _LentFile(NamedTuple):
    """A readable lent file. The size and `version` make it a cache key for the content."""

    path: Path
    size: int
    version: tuple[int, ...]


def extract_lent_strings(repo: Repository, paths: Sequence[str]) -> list[str]:
    """Return the lines and values that identify text copied from the lent files at `paths`."""
    return list(_extract_values(_stat_lent_files(repo, paths), _extract_distinctive_strings))


def has_lent_credential(repo: Repository, paths: Sequence[str], baseline: str, commit: str) -> bool:
    """Return whether `baseline..commit` adds a credential from the lent files at `paths`."""
    values = list(_extract_values(_stat_lent_files(repo, paths), _extract_credentials))
    if not has_added_secret(repo, baseline, commit, values):
        return False
    new_values = [value for value in values if not _is_value_in_baseline(repo, baseline, value)]
    return has_added_secret(repo, baseline, commit, new_values)


def _stat_lent_files(repo: Repository, paths: Sequence[str]) -> tuple[_LentFile, ...]:
    files = (repo.root / path for path in paths)
    stats = {file: file.stat() for file in files if file.is_file() and is_readable_or_symlink(file)}
    return tuple(
        _LentFile(file, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
        for file, stat in stats.items()
    )


@lru_cache(maxsize=8)
def _extract_values(
    files: tuple[_LentFile, ...], parse_line: Callable[[str], Iterator[str]]
) -> tuple[str, ...]:
    """Return what `parse_line` yields for the lines of the text `files`, smallest file first."""
    values: dict[str, None] = {}
    for file in sorted(files, key=lambda file: file.size):
        if file.size > _MAX_LENT_FILE_BYTES or len(values) >= _MAX_LENT_VALUE_COUNT:
            break
        if b"\0" not in (content := file.path.read_bytes()):
            for line in content.decode(errors="replace").splitlines():
                values |= dict.fromkeys(parse_line(line.strip()))
    return tuple(text for text in values if len(text) >= MIN_SECRET_LENGTH)[:_MAX_LENT_VALUE_COUNT]


def _extract_distinctive_strings(line: str) -> Iterator[str]:
    """Yield the parts of `line` that are rare in other text, unlike `localhost` or a number."""
    assignments = list(_parse_assignments(line))
    is_only_word = len(line.split()) == 1
    if assignments or len(line) >= _MIN_LINE_LENGTH or (is_only_word and not line.isalpha()):
        yield line
    for name, value in assignments:
        is_secret = _SECRET_NAME_PATTERN.search(name) and not value.isdigit()
        if is_secret or len(value) >= _MIN_LINE_LENGTH:
            yield value
    yield from find_url_passwords(line)


def _extract_credentials(line: str) -> Iterator[str]:
    """Yield the long values in `line` with a secret's name, except URLs, paths and sentences."""
    values = [
        value for name, value in _parse_assignments(line) if _SECRET_NAME_PATTERN.search(name)
    ]
    for value in (*values, *find_url_passwords(line)):
        if len(value) >= _MIN_LINE_LENGTH and not re.search(r"://|^[./~]|\s", value):
            yield value


def _parse_assignments(line: str) -> Iterator[tuple[str, str]]:
    """Yield each name and value in `line`. An unquoted one may end early, as in `{a: 1, b: 2}`."""
    for name, double_quoted, single_quoted, bare in _ASSIGNMENT_PATTERN.findall(line[:10_000]):
        yield name, double_quoted or single_quoted or bare
        if bare:
            yield name, _INLINE_VALUE_END_PATTERN.split(bare)[0]


def _compute_blob_ids(repo: Repository, paths: Sequence[str]) -> Iterator[str]:
    for file in _stat_lent_files(repo, paths):
        if 0 < file.size <= MAX_IMPORTED_FILE_BYTES:
            yield compute_blob_id(file.path.resolve(), repo.object_format)


def _find_values_in_objects(repo: Repository, oids: list[str], values: Sequence[str]) -> list[str]:
    """Return the `values` in the objects `oids`, including messages, authors and file names."""
    if not oids or not values:
        return []
    with tempfile.TemporaryFile() as dump:
        repo.git.run("cat-file", "--batch", "--buffer", stdin=encode_lines(oids), stdout=dump)
        with mmap.mmap(dump.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return [value for value in values if content.find(os.fsencode(value)) >= 0]


def _is_value_in_baseline(repo: Repository, baseline: str, value: str) -> bool:
    """Return whether `baseline` contains `value`, such as a default that .env repeats."""
    # On standard input, since an argument list is visible to every user of the machine.
    command = ("grep", "--quiet", "--no-textconv", "--fixed-strings", "-f", "-", baseline)
    process = repo.git.run(*command, stdin=encode_lines([value]), allowed_statuses=(0, 1))
    return process.returncode == 0


def _is_value_in_ref_name(name: str, value: str) -> bool:
    """Return whether `name` contains `value`, ignoring the punctuation that sanitizing replaces."""
    name, value = (re.sub(r"[^A-Za-z0-9]", "", text) for text in (name, value))
    return len(value) >= MIN_SECRET_LENGTH and value in name
