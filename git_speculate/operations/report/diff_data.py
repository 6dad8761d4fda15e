"""The data from which the HTML page computes the diff of any two candidates.

Each changed file of the baseline is stored once, and each version of it as ranges of those lines
and its added lines. The page thus grows with the candidates' changes, not with the number of pairs.
"""

import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from git_speculate.operations.report.overview import BASELINE_LABEL, RaceOverview
from git_speculate.repo.changes import ABSENT_MODE, GITLINK_MODE
from git_speculate.repo.git import encode_lines
from git_speculate.repo.objects import read_blobs
from git_speculate.repo.repository import Repository
from git_speculate.util.logs import get_logger
from git_speculate.util.text import encode_text, format_size

logger = get_logger(__name__)

_MAX_FILE_BYTES = 4 << 20
_MAX_FILE_COUNT = 3000  # per candidate
_MAX_PAGE_TEXT_LENGTH = 16 << 20
_MAX_TOTAL_READ_BYTES = 256 << 20
_MAX_HIGHLIGHT_LENGTH = 2 << 20
_MAX_CONTEXT_LENGTH = 400 << 10  # beyond this total, added lines are highlighted without context
_LEXER_TIMEOUT_SECONDS = 8
_PLAIN_TOKEN_CLASS = " "
_PAGE_LIMIT_NOTE = "left out, since the page is full"
_DIFF_HEADER_PATTERN = re.compile(
    rb"^index (\w+)\.\.(\w+)|^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE
)

TokenizedLine = list[str]  # each token is a one-character CSS class followed by its text
type _Hunk = tuple[range, range]  # zero-based indexes of the old lines and of their replacement


class BaselineRange(Struct, array_like=True):
    """A half-open range of the baseline's lines."""

    start: int
    end: int


class AddedLines(Struct):
    lines: list[TokenizedLine]


class BlobContent(Struct, omit_defaults=True):
    oid: str
    parts: list[BaselineRange | AddedLines] = []
    base: int | None = None  # the index of the content to which its ranges refer
    note: str | None = None  # why it has no parts


class FileVersion(Struct, frozen=True):
    path: str
    mode: str
    content: int  # an index into `DiffData.contents`


class CommitFiles(Struct):
    name: str
    files: list[tuple[str, FileVersion | None]]  # by path in the baseline; None if it is absent
    note: str | None = None


class DiffData(Struct):
    """The page's data. The first side is the baseline, with every file that another changes."""

    sides: list[CommitFiles]
    contents: list[BlobContent]


class _Blob(NamedTuple):
    path: str
    mode: str
    oid: str


class _HighlightJob(NamedTuple):
    """A text whose highlighted lines at `line_indexes` overwrite those in `output_lines`."""

    path: str
    text: str
    line_indexes: Sequence[int]
    output_lines: list[TokenizedLine]


def collect_diff_data(repo: Repository, overview: RaceOverview) -> tuple[DiffData, dict[str, str]]:
    """Return the page's data, and the reason for each omitted diff by entry name."""
    baseline = overview.race.baseline
    entries = [(entry, commit) for entry in overview.entries if (commit := entry.candidate.commit)]
    types = repo.git.read_object_types([baseline, *(commit for _, commit in entries)])
    collector = _DiffCollector(repo, baseline)
    omitted_diffs = {}
    for entry, commit in entries:
        if entry.withheld_reason:
            omitted_diffs[entry.name] = entry.withheld_reason
        elif types[baseline] == types[commit] == "commit":
            collector.add_commit(entry.name, commit)
        else:
            omitted_diffs[entry.name] = "this clone lacks its commit or the baseline"
    return collector.build_diff_data(), omitted_diffs


class _DiffCollector:
    """A builder of DiffData that reads each blob only once."""

    def __init__(self, repo: Repository, baseline: str) -> None:
        self._repo = repo
        self._baseline = baseline
        # git treats a larger file as binary, and does not print its diff.
        self._git = repo.git.with_config(f"core.bigFileThreshold={_MAX_FILE_BYTES}")
        self._sides: list[CommitFiles] = []
        self._baseline_files: dict[str, FileVersion | None] = {}
        self._blobs: list[tuple[_Blob, str | None]] = []  # each with its oid in the baseline
        self._content_indexes: dict[tuple[str, str | None], int] = {}
        self._hunks: dict[tuple[str, str], list[_Hunk]] = {}
        self._highlight_jobs: list[_HighlightJob] = []
        self._remaining_text_length = _MAX_PAGE_TEXT_LENGTH
        self._remaining_context_length = _MAX_CONTEXT_LENGTH

    def add_commit(self, name: str, commit: str) -> None:
        changes = list(self._iter_changes(commit))
        side = CommitFiles(name, [])
        if len(changes) > _MAX_FILE_COUNT:
            side.note = f"Only {_MAX_FILE_COUNT:,} of {name}'s {len(changes):,} files are here."
        for old, new in changes[:_MAX_FILE_COUNT]:
            path = _decode_with_escapes(encode_text(old.path))
            self._baseline_files[path] = self._add_version(old, None)
            has_base = old.mode != ABSENT_MODE and old.oid != new.oid
            side.files.append((path, self._add_version(new, old.oid if has_base else None)))
        self._sides.append(side)
        if any(ABSENT_MODE not in (old.mode, new.mode) for old, new in changes):
            self._read_hunks(commit)

    def build_diff_data(self) -> DiffData:
        """Read the blobs in the order of their commits, so a size limit omits the last commits."""
        texts, notes = _read_blob_texts(self._repo, [blob for blob, _ in self._blobs])
        contents: list[BlobContent] = []
        for blob, base_oid in self._blobs:
            contents.append(content := BlobContent(blob.oid, note=notes.get(blob.oid)))
            if content.note:
                continue
            hunks = []  # without hunks, as if git treats the file as binary, every line is new
            if base_oid and not contents[index := self._content_indexes[base_oid, None]].note:
                hunks = self._hunks.get((base_oid, blob.oid), [])
                content.base = index if hunks else None
            self._populate_content(content, blob.path, texts[blob.oid], hunks)
        _apply_highlighting(self._highlight_jobs)
        baseline = CommitFiles(BASELINE_LABEL, list(self._baseline_files.items()))
        return DiffData([baseline, *self._sides], contents)

    def _iter_changes(self, commit: str) -> Iterator[tuple[_Blob, _Blob]]:
        options = ("-r", "-z", "-M", "--ignore-submodules=none")
        records = iter(self._git.read_records("diff-tree", *options, self._baseline, commit))
        for record in records:
            old_mode, mode, old_oid, oid, status = record.removeprefix(":").split()
            old_path = next(records)
            path = next(records) if status.startswith("R") else old_path
            yield _Blob(old_path, old_mode, old_oid), _Blob(path, mode, oid)

    def _add_version(self, blob: _Blob, base_oid: str | None) -> FileVersion | None:
        if blob.mode == ABSENT_MODE:
            return None
        index = self._content_indexes.setdefault((blob.oid, base_oid), len(self._blobs))
        if index == len(self._blobs):
            self._blobs.append((blob, base_oid))
        return FileVersion(_decode_with_escapes(encode_text(blob.path)), blob.mode, index)

    def _read_hunks(self, commit: str) -> None:
        options = ("-r", "-M", "-U0", "--full-index", "--diff-filter=MR")
        patch = self._git.run("diff-tree", *options, self._baseline, commit).stdout
        hunks: list[_Hunk] = []
        for match in _DIFF_HEADER_PATTERN.finditer(patch):
            if match[1]:
                hunks = self._hunks[match[1].decode(), match[2].decode()] = []
            else:
                hunks.append((_parse_range(match[3], match[4]), _parse_range(match[5], match[6])))

    def _populate_content(
        self, content: BlobContent, path: str, text: str, hunks: list[_Hunk]
    ) -> None:
        """Store `text` in `content` if it fits in the page, and queue its highlighting."""
        lines = re.findall(r"[^\n]*\n|[^\n]+", text)
        indexes = [*new for _, new in hunks] if hunks else range(len(lines))
        added_text = "".join(lines[index] for index in indexes)
        if len(added_text) > self._remaining_text_length:
            content.note = _PAGE_LIMIT_NOTE
            return
        self._remaining_text_length -= len(added_text)
        added_lines = [[_PLAIN_TOKEN_CLASS + lines[index]] for index in indexes]
        content.parts = list(_iter_parts(hunks, len(lines), added_lines))
        if hunks and len(text) <= self._remaining_context_length:
            self._remaining_context_length -= len(text)
        else:
            text, indexes = added_text, range(len(indexes))
        self._highlight_jobs.append(_HighlightJob(path, text, indexes, added_lines))


def _iter_parts(
    hunks: list[_Hunk], line_count: int, added_lines: list[TokenizedLine]
) -> Iterator[BaselineRange | AddedLines]:
    """Yield the parts of a file of `line_count` lines, in which `hunks` insert `added_lines`."""
    remaining_lines = iter(added_lines)
    start = 0
    for old, new in hunks:
        yield BaselineRange(start, old.start)
        if new:
            yield AddedLines(list(islice(remaining_lines, len(new))))
        start = old.stop
    if hunks:
        yield BaselineRange(start, start + line_count - new.stop)
    elif added_lines:
        yield AddedLines(added_lines)


def _read_blob_texts(repo: Repository, blobs: list[_Blob]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the text of the displayable `blobs`, and a note for each other one, by object id."""
    texts = {oid: f"Subproject commit {oid}\n" for _, mode, oid in blobs if mode == GITLINK_MODE}
    oids = list(dict.fromkeys(blob.oid for blob in blobs if blob.oid not in texts))
    sizes = repo.git.read_lines("cat-file", "--batch-check=%(objectsize)", stdin=encode_lines(oids))
    notes = {}
    remaining_bytes = _MAX_TOTAL_READ_BYTES
    for oid, size in zip(oids, sizes, strict=True):
        if not size.isdigit():
            notes[oid] = "not in this clone"
        elif int(size) > _MAX_FILE_BYTES:
            notes[oid] = f"too large to show, at {format_size(int(size))}"
        elif int(size) > remaining_bytes:
            notes[oid] = _PAGE_LIMIT_NOTE
        else:
            remaining_bytes -= int(size)
    oids = [oid for oid in oids if oid not in notes]
    for oid, data in zip(oids, read_blobs(repo, oids), strict=True):
        if b"\0" in data[:8000]:  # git's own heuristic
            notes[oid] = f"binary, {len(data):,} bytes"
        else:
            texts[oid] = _decode_with_escapes(data)
    return texts, notes


def _apply_highlighting(all_jobs: list[_HighlightJob]) -> None:
    """Run the jobs that fit in the size limit. Those that time out stay plain text.

    The lexers run in a subprocess, since a candidate's text can make them backtrack for hours.
    """
    jobs = []
    remaining_length = _MAX_HIGHLIGHT_LENGTH
    for job in all_jobs:
        if job.line_indexes and len(job.text) <= remaining_length:
            remaining_length -= len(job.text)
            jobs.append(job)
    if not jobs:
        return
    files = [(encode_text(Path(job.path).name).decode(errors="replace"), job.text) for job in jobs]
    # -P keeps the script's directory out of sys.path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("lexer.py"))]
    try:
        stdin, timeout = msgspec.json.encode(files), _LEXER_TIMEOUT_SECONDS
        output = subprocess.run(command, input=stdin, capture_output=True, timeout=timeout).stdout
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
    responses = output.split(b"\n")[:-1]
    logger.debug("the lexer finished %d of %d files", len(responses), len(jobs))
    for job, response in zip(jobs, responses, strict=False):
        if highlighted_lines := msgspec.json.decode(response, type=list[TokenizedLine]):
            for line, index in zip(job.output_lines, job.line_indexes, strict=True):
                line[:] = highlighted_lines[index]


def _parse_range(start: bytes, count: bytes | None) -> range:
    """Parse a hunk's range. `start` is one-based, or the preceding line if `count` is 0."""
    length = 1 if count is None else int(count)
    first_index = int(start) - 1 if length else int(start)
    return range(first_index, first_index + length)


def _decode_with_escapes(data: bytes) -> str:
    """Decode `data`, escaping invalid UTF-8 so that different bytes remain different."""
    return data.decode(errors="backslashreplace")
