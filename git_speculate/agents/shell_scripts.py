"""The shell scripts that set up and clean up a sandbox's HOME around an agent's command.

Files are transferred as base64-encoded tar archives, in a script or in its output, since every
kind of sandbox supports that. The host never extracts an archive from a sandbox.
"""

import base64
import gzip
import io
import os
import shlex
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from copy import replace
from pathlib import Path
from posixpath import dirname

from git_speculate.agents.protocol import Launch
from git_speculate.agents.routes import GATEWAY_URL_PLACEHOLDER
from git_speculate.util.errors import SpeculateError
from git_speculate.util.redaction import mask_secrets
from git_speculate.util.text import encode_text

MAX_CONVERSATION_BYTES = 64 << 20
_MAX_COPIED_FILE_BYTES = 2 << 20
_MAX_COPIED_TOTAL_BYTES = 24 << 20
_EXCLUDED_NAMES = (".git", "node_modules", ".venv", "__pycache__")

# Sends the records of each new session file to stderr while the agent runs.
_TAIL_SESSION_SCRIPT = """\
(
	cd && while :
	do
		for file in {session}
		do
			case $tailed_files in *"<$file>"*) continue ;; esac
			test -f "$file" || continue
			tailed_files="$tailed_files<$file>"
			tail -n +1 -f "$file" | grep --line-buffered -E {record} &
		done
		sleep 0.2 || sleep 1
	done
) 3>&2 2>/dev/null >&3 &
"""


def substitute_gateway_url(launch: Launch, gateway_url: str) -> Launch:
    """Return `launch` for a sandbox whose gateway is at `gateway_url`."""
    return _apply_replacements(launch, {GATEWAY_URL_PLACEHOLDER: gateway_url})


def substitute_real_credentials(launch: Launch) -> Launch:
    """Return `launch` with the real endpoints and credentials, for a sandbox without a gateway."""
    replacements = {}
    for route in launch.routes:
        replacements[route.url_in_sandbox] = route.url
        for credential in route.credentials:
            if not credential.is_allowed_in_sandbox:
                raise SpeculateError(
                    "agent",
                    f"{launch.account} has too many permissions for a sandbox without a gateway; "
                    "use Podman, or a credential that is only for the model",
                )
            replacements[credential.placeholder] = credential.read_value()
    return _apply_replacements(launch, replacements)


def build_agent_prelude(launch: Launch, follow_session: bool) -> tuple[str, dict[str, str]]:
    """Return the script that precedes `launch.command`, and the environment for both.

    Each file's content is passed in a variable, so that it is in no process's arguments.
    """
    lines = []
    env = dict(launch.env)
    for index, (path, content) in enumerate(launch.files.items()):
        variable = f"SPECULATE_FILE_{index}"
        env[variable] = content
        mkdir = f'mkdir -p "$HOME"/{shlex.quote(dirname(path))}'
        write = f'printf %s "${variable}" >"$HOME"/{shlex.quote(path)}'
        lines.append(f"(umask 077 && {mkdir} && {write}) || exit; unset {variable}\n")
    if launch.session and follow_session:
        record = shlex.quote(launch.record)
        lines.append(_TAIL_SESSION_SCRIPT.format(session=launch.session, record=record))
    return "".join(lines), env


def build_session_dump_script(launch: Launch) -> str:
    """Return a script that prints all session records, since `tail` can miss the last ones."""
    if not launch.session:
        return ""
    return f"cd || exit; grep -shE {shlex.quote(launch.record)} {launch.session} >&2\n"


def build_agent_cleanup_script(launch: Launch) -> str:
    """Return a script that removes the files of `launch`, or "" if it has none."""
    paths = shlex.join([*launch.files, *launch.copies])
    globs = " ".join([paths, launch.session, launch.traces, launch.conversation]).strip()
    return f"{build_session_dump_script(launch)}cd && rm -rf {globs}" if globs else ""


def build_pack_script(globs: str) -> str:
    """Return a script that prints an archive of the matches of `globs`, if there are any."""
    return (
        f"cd || exit; set --; for path in {globs}; "
        'do test -e "$path" && set -- "$@" "$path"; done; '
        'test $# = 0 || tar -cf - "$@" | base64 || true'
    )


def redact_conversation_archive(encoded_archive: bytes, secrets: Iterable[str]) -> bytes:
    """Mask `secrets` in a pack script's output, and gzip it. Raise ValueError if it is invalid."""
    archive = base64.b64decode(encoded_archive)
    if not archive.endswith(bytes(2 * tarfile.BLOCKSIZE)):
        raise ValueError("the archive is truncated")
    # Masking preserves lengths, so the archive and any database in it stay valid.
    return gzip.compress(mask_secrets(archive, map(encode_text, secrets)), compresslevel=1)


def build_unpack_script(archive: bytes) -> str:
    """Return a script that embeds the gzipped `archive` and extracts it in HOME."""
    # printf is built into the shell, and so takes an argument of any length.
    return f"cd && printf %s '{base64.encodebytes(archive).decode()}' | base64 -d | tar -xzof -"


def archive_user_files(copies: Mapping[str, Path]) -> bytes:
    """Return a gzipped archive of `copies`. Follow symlinks, whose targets a sandbox lacks."""
    files = [*_iter_files(name, path, frozenset()) for name, path in copies.items()]
    buffer = io.BytesIO()
    remaining_bytes = _MAX_COPIED_TOTAL_BYTES
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1, dereference=True) as archive:
        # Smallest first, so that a skill's large assets cannot displace instruction files.
        for size, name, path in sorted(files):
            remaining_bytes -= size
            if size > _MAX_COPIED_FILE_BYTES or remaining_bytes < 0:
                break
            entry = tarfile.TarInfo(name)
            entry.size = size
            entry.mode = 0o755 if os.access(path, os.X_OK) else 0o644
            with path.open("rb") as file:
                archive.addfile(entry, file)
    return buffer.getvalue()


def _iter_files(name: str, path: Path, parents: frozenset[Path]) -> Iterator[tuple[int, str, Path]]:
    """Yield the size, archive name and path of each copyable file at or under `path`."""
    if path.name in _EXCLUDED_NAMES or path.name.startswith(".env") or not os.access(path, os.R_OK):
        return
    if path.is_file():
        yield path.stat().st_size, name, path
    elif path.is_dir() and path.resolve() not in parents:
        for child in path.iterdir():
            yield from _iter_files(f"{name}/{child.name}", child, parents | {path.resolve()})


def _apply_replacements(launch: Launch, replacements: Mapping[str, str]) -> Launch:
    def replace_all(text: str) -> str:
        for old, new in replacements.items():
            text = text.replace(old, new)
        return text

    return replace(
        launch,
        command=replace_all(launch.command),
        resume=replace_all(launch.resume),
        env={name: replace_all(value) for name, value in launch.env.items()},
        files={path: replace_all(content) for path, content in launch.files.items()},
    )
