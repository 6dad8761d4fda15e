"""Agents' saved conversations. They stay on this machine, outside every ref."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from git_speculate.agents.protocol import Launch
from git_speculate.agents.shell_scripts import (
    MAX_CONVERSATION_BYTES,
    build_pack_script,
    build_unpack_script,
    redact_conversation_archive,
)
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.util.files import write_file_atomically
from git_speculate.util.logs import get_logger
from git_speculate.util.text import Stream
from git_speculate.workspaces.protocol import SandboxShell

PARENT_CONVERSATION = "_parent"

logger = get_logger(__name__)


def get_conversation_directory(local: LocalRace, attempt_name: str) -> Path:
    return local.directory / "conversations" / attempt_name


def prepare_conversation_directory(local: LocalRace, attempt_name: str) -> Path:
    """Return the attempt's directory, which in a follow-up starts as a copy of the parent's."""
    directory = get_conversation_directory(local, attempt_name)
    parent_directory = get_conversation_directory(local, PARENT_CONVERSATION)
    if parent_directory.is_dir() and not directory.exists():
        shutil.copytree(parent_directory, directory)
    return directory


def restore_conversation(
    shell: SandboxShell, launch: Launch, directory: Path, agent_name: str
) -> bool:
    """Unpack the agent's conversation from `directory` in `shell`. Return whether it has one."""
    path = directory / f"{agent_name}.tar.gz"
    if not launch.resume or not path.exists():
        return False
    shell.run_internal_script(build_unpack_script(path.read_bytes()))
    return True


def save_conversation(
    shell: SandboxShell, launch: Launch, directory: Path, agent_name: str, secrets: Iterable[str]
) -> None:
    """Archive the conversation in `directory`. If it is missing or too large, keep the last one."""
    output = bytearray()

    def collect_output(stream: Stream, data: bytes) -> None:
        if stream == "stdout" and len(output) <= MAX_CONVERSATION_BYTES:
            output.extend(data)

    shell.run_internal_script(build_pack_script(launch.conversation), collect_output)
    try:
        archive = redact_conversation_archive(bytes(output), secrets)
    except ValueError as error:
        logger.warning("cannot save the conversation of %s: %s", agent_name, error)
        return
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    write_file_atomically(directory / f"{agent_name}.tar.gz", archive)
