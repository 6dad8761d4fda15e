"""Runs a command in a sandbox within its timeouts, and the services that it depends on."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple

from git_speculate.agents.protocol import Transcript
from git_speculate.config.options import Duration
from git_speculate.execution.context import TaskContext
from git_speculate.execution.network import GatewayConnection, GatewayPolicy
from git_speculate.execution.output import OutputReader
from git_speculate.gateway.access_rules import HostList
from git_speculate.util.cancellation import Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import Stream, strip_control_characters
from git_speculate.workspaces.protocol import SandboxShell, Workspace

SIGNAL_STATUS_OFFSET = 128  # a shell reports death by signal N as 128 + N
CANNOT_RUN_STATUSES = (126, 127)

logger = get_logger(__name__)


class CommandExit(NamedTuple):
    """The result of a command. `error_message` is a predicate, such as "exited with status 1"."""

    status: int | None  # None if it was stopped
    error_message: str | None  # None if it succeeded
    output: OutputReader

    def format_error(self, subject: str) -> str:
        return f"{subject} {self.error_message}\n{self.output.tail}".rstrip()


def open_gateway_connection(context: TaskContext, shell: SandboxShell) -> GatewayConnection:
    """Start the sandbox of `shell` unless it is running, and return its gateway connection."""
    context.token.raise_if_cancelled()
    shell.open()
    return context.network.connections[shell.name]


def run_command(
    context: TaskContext,
    shell: SandboxShell,
    command: str,
    *,
    stdin: str = "",
    env: Mapping[str, str] = frozendict(),
    transcript: Transcript | None = None,
    idle_timeout: Duration | None = None,
    on_lines: Callable[[Stream, str], None] = lambda *_: None,
    policy: GatewayPolicy | None = None,
) -> CommandExit:
    """Run `command` in `shell` and log its output. Raise CancelledError if the task is cancelled.

    `transcript` parses the output, and `on_lines` receives the text that it returns.
    """
    connection = open_gateway_connection(context, shell)
    policy = policy or GatewayPolicy(connection.rules, connection.create_recorder(), HostList())
    transcript = transcript or Transcript()
    timeout = context.options.parsed.timeout
    deadline = Deadline(timeout.seconds)
    timeout_message = None

    def parse_lines(stream: Stream, lines: str) -> str:
        text = transcript.read(stream, lines)
        on_lines(stream, text)
        if last_line := text[-2000:].strip().rpartition("\n")[2]:
            context.show_activity(last_line)
        return text

    def should_stop() -> bool:
        nonlocal timeout_message
        last_activity_time = max(output.last_output_time, policy.traffic.last_activity_time)
        if deadline.has_expired():
            timeout_message = f"timed out after {timeout}; raise --timeout if it needs longer"
        elif idle_timeout and time.monotonic() - last_activity_time > idle_timeout.seconds:
            hint = "raise --idle-timeout if it needs longer"
            timeout_message = f"was silent for {idle_timeout}; {hint}"
        is_stalled = transcript.hopeless or policy.traffic.is_stalled_by_rate_limit
        return bool(timeout_message or is_stalled or context.token.reason)

    output = OutputReader(context.log, context.secrets, parse_lines)
    with connection.apply_policy(policy, context.write_log), closing(output):
        status = shell.run(command, stdin=stdin, env=env, on_output=output, stop=should_stop)
    if status is None:
        error_message: str | None = timeout_message or "was stopped"
    else:
        error_message = _describe_exit_status(status)
    logger.debug("the command in %s %s", shell.name, error_message or "succeeded")
    context.token.raise_if_cancelled()
    return CommandExit(status, error_message, output)


@contextmanager
def run_services(context: TaskContext, workspace: Workspace) -> Iterator[None]:
    """Start the race's services in `workspace`, wait until they are ready, and stop them on exit.

    They must not outlive the block: the host then reads the workspace, and a service that an agent
    controls could replace a file with a symbolic link to one of the user's.
    """
    if not context.options.services:
        yield
        return
    context.show_activity("starting the services")
    try:
        try:
            workspace.start_services(context.token.is_cancelled)
        except SpeculateError as error:  # it can quote a service's output
            raise SpeculateError(error.code, context.secrets.redact_secrets(str(error))) from None
        context.token.raise_if_cancelled()
        yield
    finally:
        if output := workspace.stop_services().decode(errors="replace").rstrip():
            context.log.write_heading("services")
            context.write_log(strip_control_characters(output) + "\n")


def _describe_exit_status(status: int) -> str | None:
    signal_number = status - SIGNAL_STATUS_OFFSET
    if signal_number == signal.SIGKILL:
        return "was killed by SIGKILL (exit 137), perhaps for running out of memory"
    if signal_number in signal.Signals:
        return f"was killed by {signal.Signals(signal_number).name} (exit {status})"
    if status in CANNOT_RUN_STATUSES:
        cause = "a program is missing or not executable in the sandbox"
        return f"could not run (exit {status}); {cause}"
    return f"exited with status {status}" if status else None
