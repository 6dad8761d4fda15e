"""Limits on how much of an agent's work is imported into git. The rest stays in its worktree."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable
from pathlib import Path
from typing import NamedTuple

from git_speculate.repo.git import Git, encode_revision_range
from git_speculate.repo.quarantine import Quarantine
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import is_readable_or_symlink, iter_path_prefixes
from git_speculate.util.text import format_size, truncate_line

MAX_IMPORTED_FILE_BYTES = 50 << 20
# A batch takes git about a second, and cancellation is checked between batches.
_MAX_BATCH_BYTES = 16 << 20
_MAX_BATCH_FILE_COUNT = 3000
_MAX_ZLIB_RATIO = 1032


class ImportLimit(NamedTuple):
    """The maximum size of one import."""

    max_bytes: int
    max_file_count: int


DEFAULT_LIMIT = ImportLimit(256 << 20, 100_000)
# Saving a stopped agent's work cannot be cancelled, and the race's result waits for it.
CANCELLED_ATTEMPT_LIMIT = ImportLimit(64 << 20, 5000)


def is_file_too_large(path: Path) -> bool:
    try:
        return path.lstat().st_size > MAX_IMPORTED_FILE_BYTES
    except FileNotFoundError, NotADirectoryError:
        return False


def stage_files_within_limit(
    git: Git,
    paths: Iterable[str],
    tracked_paths: Container[str],
    limit: ImportLimit,
    check_cancelled: Callable[[], None] = lambda: None,
) -> list[str]:
    """Add `paths` to the index. Return those that are unreadable, too large, or over `limit`."""
    sizes = {}
    unsaved_paths = []
    for path in paths:
        file = git.cwd / path
        if is_readable_or_symlink(file) and not is_file_too_large(file):
            sizes[path] = file.lstat().st_size
        else:
            unsaved_paths.append(path)

    batches: list[list[str]] = [[]]
    file_count = total_bytes = batch_bytes = 0
    for path in _sort_by_import_priority(sizes, tracked_paths):
        if file_count >= limit.max_file_count or total_bytes + sizes[path] > limit.max_bytes:
            unsaved_paths.append(path)
            continue
        if batch_bytes >= _MAX_BATCH_BYTES or len(batches[-1]) >= _MAX_BATCH_FILE_COUNT:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(path)
        file_count += 1
        total_bytes += sizes[path]
        batch_bytes += sizes[path]

    for batch in filter(None, batches):
        check_cancelled()
        git.run_on_paths("update-index", "--add", "--replace", paths=batch)
    return unsaved_paths


class ImportLimitError(SpeculateError):
    """An agent's own commits exceed the import limit."""

    def __init__(self, cause: str) -> None:
        super().__init__("io", f"its commits hold {cause}")


class LimitedQuarantine(Quarantine):
    """A quarantine that checks the sizes in the objects' headers before it imports them."""

    def __init__(self, repo: Repository, git_dir: Path, limit: ImportLimit = DEFAULT_LIMIT) -> None:
        super().__init__(repo, git_dir)
        self._limit = limit

    def import_objects(self, tips: Collection[str], baseline: str) -> None:
        if not self._is_below_limit_by_compressed_size():
            self._check_import_limit(tips, baseline)
        super().import_objects(tips, baseline)

    def _is_below_limit_by_compressed_size(self) -> bool:
        """Bound the size without a git process. A pack's compression ratio has no bound."""
        objects = [path for path in self._regular_files if path.startswith("objects/")]
        if any(path.endswith(".pack") for path in objects):
            return False
        compressed_bytes = sum((self._git_dir / path).lstat().st_size for path in objects)
        return compressed_bytes * _MAX_ZLIB_RATIO <= MAX_IMPORTED_FILE_BYTES

    def _check_import_limit(self, tips: Collection[str], baseline: str) -> None:
        revisions = encode_revision_range(tips, baseline)
        objects = self._git.run("rev-list", "--objects", "--stdin", stdin=revisions).stdout
        option = "--batch-check=%(objectsize) %(objecttype) %(rest)"
        total_bytes = file_count = 0
        for line in self._git.read_lines("cat-file", option, "--buffer", stdin=objects):
            size, object_type, path = line.split(" ", 2)
            if int(size) > MAX_IMPORTED_FILE_BYTES:
                name = truncate_line(path) or f"a {object_type}"
                max_size = format_size(MAX_IMPORTED_FILE_BYTES)
                raise ImportLimitError(f"{name}, which is larger than {max_size}")
            total_bytes += int(size)
            file_count += object_type == "blob"
        max_bytes, max_count = self._limit
        if total_bytes > max_bytes or file_count > max_count:
            raise ImportLimitError(f"more than {format_size(max_bytes)} or {max_count:,} files")


def _sort_by_import_priority(sizes: dict[str, int], tracked_paths: Container[str]) -> list[str]:
    """Sort the paths in `sizes`. A directory with many new files is generated, so it is last."""
    file_counts = Counter(prefix for path in sizes for prefix in iter_path_prefixes(path))

    def get_sort_key(path: str) -> tuple[bool, int, int]:
        neighbor_count = sum(file_counts[prefix] for prefix in iter_path_prefixes(path))
        return path not in tracked_paths, neighbor_count, sizes[path]

    return sorted(sizes, key=get_sort_key)
