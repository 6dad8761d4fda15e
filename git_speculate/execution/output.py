"""Splits a command's output into redacted lines, bounded in memory and on disk."""

import time
from collections.abc import Callable
from pathlib import Path

from git_speculate.util.redaction import Secrets
from git_speculate.util.text import Stream, strip_control_characters

MAX_LOG_BYTES = 16 << 20
_OVERFLOW_TAIL_BYTES = 64 << 10
_MAX_LINE_BYTES = 1 << 20
_TAIL_LENGTH = 8000
_TAIL_LINE_COUNT = 20
_TAIL_WIDTH = 300


class TaskLog:
    """One thread's log file. Beyond MAX_LOG_BYTES, only the end of each step is written."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._size = 0
        self._overflow_bytes = 0  # of this step, beyond the limit
        self._overflow_tail = b""

    def write_heading(self, text: str) -> None:
        self._append_bytes(f"== {text}\n".encode())

    def write(self, text: str) -> None:
        data = text.encode(errors="replace")
        if not self._overflow_bytes and self._size + len(data) <= MAX_LOG_BYTES:
            self._append_bytes(data)
        else:
            self._overflow_bytes += len(data)
            self._overflow_tail = (self._overflow_tail + data)[-_OVERFLOW_TAIL_BYTES:]

    def end_step(self) -> None:
        if self._overflow_bytes:
            omitted_count = self._overflow_bytes - len(self._overflow_tail)
            self._append_bytes(f"[{omitted_count:,} bytes were cut here]\n".encode())
            self._append_bytes(self._overflow_tail)
        self._overflow_bytes = 0
        self._overflow_tail = b""

    def _append_bytes(self, data: bytes) -> None:
        with self.path.open("ab") as file:
            self._size += file.write(data)


class OutputReader:
    """The output callback of one command. `parse` receives whole lines, and returns what to log."""

    def __init__(self, log: TaskLog, secrets: Secrets, parse: Callable[[Stream, str], str]) -> None:
        self._log = log
        self._secrets = secrets
        self._parse = parse
        self._buffers: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        self._long_tail = ""
        self.last_output_time = time.monotonic()

    def __call__(self, stream: Stream, data: bytes) -> None:
        self.last_output_time = time.monotonic()
        buffer = self._buffers[stream]
        rest_of_line, newline, remainder = data.partition(b"\n")
        if len(buffer) < _MAX_LINE_BYTES:
            buffer += rest_of_line
        if not newline:
            return
        if len(buffer) >= _MAX_LINE_BYTES:
            buffer += b" [the rest of this line was cut]"
        lines, last_newline, unfinished = remainder.rpartition(b"\n")
        self._process_lines(stream, b"".join((buffer, b"\n", lines, last_newline)))
        buffer[:] = unfinished

    def close(self) -> None:
        for stream, buffer in self._buffers.items():
            if buffer:
                self(stream, b"\n")
        self._log.end_step()

    @property
    def long_tail(self) -> str:
        """The last _TAIL_LENGTH characters."""
        return strip_control_characters(self._long_tail)

    @property
    def tail(self) -> str:
        """The last _TAIL_LINE_COUNT lines."""
        lines = self.long_tail.strip("\n").split("\n")[-_TAIL_LINE_COUNT:]
        return "\n".join(line[-_TAIL_WIDTH:] for line in lines).rstrip()

    def _process_lines(self, stream: Stream, data: bytes) -> None:
        lines = self._secrets.redact_secrets(data.decode(errors="replace"))
        # Redact again: parsing can join or unescape the parts of a secret.
        if text := self._secrets.redact_secrets(self._parse(stream, lines)):
            self._log.write(text)
            self._long_tail = (self._long_tail + text[-_TAIL_LENGTH:])[-_TAIL_LENGTH:]
