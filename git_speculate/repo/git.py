"""The runner of every git process: no hooks, a clean environment, a timeout and a log record."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple
lazy import shutil
lazy import tempfile

from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.redaction import redact_diagnostic
from git_speculate.util.text import truncate_line

logger = get_logger(__name__)

# One command may check out a huge tree, and fetch its blobs from a promisor remote.
_TIMEOUT_SECONDS = 3600
_MAX_STDERR_LENGTH = 2000
_EMPTY_VARIABLE = "GIT_SPECULATE_EMPTY"
# Untranslated messages, for `GitError.may_be_caused_by_prune`.
_FIXED_VARIABLES = frozendict(GIT_OPTIONAL_LOCKS="0", LANGUAGE="C")

# Git sets these for its hooks and aliases. They would point our commands at another repository or
# index, or change what a path means.
_REDIRECTING_VARIABLES = re.compile(
    r"""GIT_( DIR | WORK_TREE | IMPLICIT_WORK_TREE | COMMON_DIR | INDEX_FILE | PREFIX | NAMESPACE
            | OBJECT_DIRECTORY | ALTERNATE_OBJECT_DIRECTORIES | SHALLOW_FILE | GRAFT_FILE
            | \w+_PATHSPECS | REFLOG_ACTION )
      | GITHEAD_\w+""",
    re.VERBOSE,
)

# A hook such as `./lint.sh` would be a candidate's script when git runs in a candidate's files.
# core.hooksPath does not stop the hooks that are set in config, so the events that plumbing can
# cause are turned off as well. Git 2.54 lacks that switch: see `Git.without_hooks`.
_DISABLE_HOOKS_OPTIONS = (
    *("-c", f"core.hooksPath={os.devnull}"),
    *("-c", "hook.post-index-change.enabled=false"),
    *("-c", "hook.reference-transaction.enabled=false"),
)

# Git exits with 128 for any fatal error, so only stderr identifies a deleted object, temporary file
# or object directory. The pattern is broad, since a needless retry is harmless.
_PRUNE_ERROR_PATTERN = re.compile(
    r"""\b(bad|invalid|missing|unknown|nonexistent|not)\ .*\b(object|commit|tree|blob|revision)
      | (unable\ to|not|n't|failed\ to)\ (be\ )?(read|find|found|get|parse|load|access|unpack)
      | no\ such\ file | bad\ file | but\ not\ in | does\ not\ exist | is\ unavailable | corrupt
      | single\ revision | (unexpected|expected\ \w+)\ type | building\ trees | merge\ info
      | unable\ to\ migrate""",
    re.IGNORECASE | re.VERBOSE,
)


class GitError(SpeculateError):
    """A git process that exited with an unexpected status. The message is redacted."""

    def __init__(self, arguments: Sequence[str], exit_status: int, stderr: bytes) -> None:
        output = stderr.decode(errors="replace").strip()
        self.exit_status = exit_status
        self.stderr = redact_diagnostic(output)[-_MAX_STDERR_LENGTH:]
        self.may_be_caused_by_prune = bool(_PRUNE_ERROR_PATTERN.search(output))
        summary = f"`{_format_command(arguments)}` exited with status {exit_status}"
        super().__init__("git", f"{summary}: {self.stderr}" if output else summary)


class Git(NamedTuple):
    """A working directory, global options and environment variables with which to run git."""

    cwd: Path
    options: tuple[str, ...] = ()
    env: Mapping[str, str] = frozendict()
    # Git inherits these, so that their locks stay held if it outlives this process.
    lock_descriptors: tuple[int, ...] = ()
    # Leaves the user's hook settings in effect, for a command that only reads them.
    keeps_hook_config: bool = False

    def with_env(self, **env: str) -> Git:
        return self._replace(env={**self.env, **env})

    def with_config(self, *settings: str) -> Git:
        """Return a copy that applies `settings`, each of the form `key=value`."""
        return self._replace(options=(*self.options, *(*("-c", pair) for pair in settings)))

    def with_empty_config(self, keys: Iterable[str]) -> Git:
        """Return a copy with `keys` empty, which is also false. Unlike `-c`, a key may have `=`."""
        options = (*self.options, *(f"--config-env={key}={_EMPTY_VARIABLE}" for key in keys))
        return self._replace(options=options, env={**self.env, _EMPTY_VARIABLE: ""})

    def without_hooks(self, config_keys: Iterable[str]) -> Git:
        """Return a copy that disables, by name, each hook that `config_keys` define."""
        event_keys = (key for key in config_keys if re.match(r"hook\..*\.event$", key))
        return self.with_empty_config(key.removesuffix("event") + "enabled" for key in event_keys)

    @contextmanager
    def use_temporary_index(self, source_index: Path | None = None) -> Iterator[Git]:
        """Yield a copy whose index is temporary: a copy of `source_index`, or else empty."""
        with tempfile.TemporaryDirectory() as directory:
            if source_index:
                shutil.copy2(source_index, f"{directory}/index")
            yield self.with_env(GIT_INDEX_FILE=f"{directory}/index")

    def run(
        self,
        *args: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        allowed_statuses: Container[int] = (0,),
    ) -> subprocess.CompletedProcess[bytes]:
        """Run git with `args`. Raise GitError unless its exit status is in `allowed_statuses`."""
        hook_options = () if self.keeps_hook_config else _DISABLE_HOOKS_OPTIONS
        start_time = time.monotonic()
        try:
            process = subprocess.run(
                ["git", *hook_options, *self.options, *args],
                cwd=self.cwd,
                env={**build_git_environment(), **_FIXED_VARIABLES, **self.env},
                input=stdin if isinstance(stdin, bytes) else None,
                stdin=None if isinstance(stdin, bytes) else stdin,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=self.lock_descriptors,
                start_new_session=True,  # Ctrl-C must not kill the commands that save the work
                timeout=_TIMEOUT_SECONDS,
            )
        except FileNotFoundError as error:
            message = f"cannot run git: {error.filename} does not exist"
            raise SpeculateError("git", message) from None
        except subprocess.TimeoutExpired:
            message = f"`{_format_command(args)}` timed out after {_TIMEOUT_SECONDS:g}s"
            logger.debug("%s in %s", message, self.cwd)
            hint = "check the repository's disk, filters and promisor remote, then try again"
            raise SpeculateError("git", f"{message}; {hint}") from None
        status, seconds = process.returncode, time.monotonic() - start_time
        logger.debug("git %s in %s: status %d, %.3fs", shlex.join(args), self.cwd, status, seconds)
        if status not in allowed_statuses:
            raise GitError(args, status, process.stderr)
        return process

    def run_on_paths(self, command: str, *options: str, paths: Iterable[str]) -> None:
        """Run `command` with `paths` on its standard input, unless there are none."""
        if stdin := encode_nul_terminated(paths):
            self.run(command, "-z", *options, "--stdin", stdin=stdin)

    def read_text(self, *args: str, stdin: bytes = b"") -> str:
        """Return the output of `args` without its final newline."""
        return os.fsdecode(self.run(*args, stdin=stdin).stdout).removesuffix("\n")

    def try_read_text(self, *args: str, allowed_statuses: Container[int] = (0, 1)) -> str | None:
        """Return the output of `args`, or None for a nonzero status in `allowed_statuses`."""
        process = self.run(*args, allowed_statuses=allowed_statuses)
        return None if process.returncode else os.fsdecode(process.stdout).removesuffix("\n")

    def read_lines(self, *args: str, stdin: bytes = b"") -> list[str]:
        return os.fsdecode(self.run(*args, stdin=stdin).stdout).split("\n")[:-1]

    def read_records(
        self, *args: str, stdin: bytes = b"", allowed_statuses: Container[int] = (0,)
    ) -> list[str]:
        """Return the NUL-terminated records in the output of `args`, which must include -z."""
        process = self.run(*args, stdin=stdin, allowed_statuses=allowed_statuses)
        return os.fsdecode(process.stdout).split("\0")[:-1]

    def read_config(self) -> dict[str, str]:
        """Return the last value of every setting. Sections and names are in lower case."""
        records = self._replace(keeps_hook_config=True).read_records("config", "-z", "--list")
        entries = (record.partition("\n") for record in records)
        return {key: value if separator else "true" for key, separator, value in entries}

    def read_object_types(self, oids: Iterable[str]) -> dict[str, str]:
        """Return the type of each of `oids`: commit, tree, blob, tag or missing."""
        option = "--batch-check=%(objectname) %(objecttype)"
        lines = self.read_lines("cat-file", option, "--buffer", stdin=encode_lines(oids))
        return dict(line.split(" ") for line in lines)


def build_git_environment() -> dict[str, str]:
    """Return this process's environment without the variables that would redirect git."""
    variables = os.environ.items()
    return {name: value for name, value in variables if not _REDIRECTING_VARIABLES.fullmatch(name)}


def encode_nul_terminated(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def encode_lines(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{item}\n" for item in items))


def encode_revision_range(tips: Iterable[str], *excluded_tips: str) -> bytes:
    """Return the `--stdin` input that selects what `tips` reach and `excluded_tips` do not."""
    return encode_lines([*tips, *(f"^{tip}" for tip in excluded_tips)])


def _format_command(arguments: Sequence[str]) -> str:
    return truncate_line(shlex.join(["git", *map(redact_diagnostic, arguments)]), 500)
