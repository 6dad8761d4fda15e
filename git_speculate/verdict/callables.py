"""Calls a `validate` or `score` function that was passed to the Python API."""

import inspect
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from copy import replace
from dataclasses import dataclass
from typing import Any

from git_speculate.agents.protocol import Agent
from git_speculate.execution.commands import run_command
from git_speculate.execution.context import RaceContext
from git_speculate.execution.plan import CommandResult, Evaluation
from git_speculate.race.result import AgentResult
from git_speculate.race.result_builder import build_agent_result
from git_speculate.race.state import Reason
from git_speculate.util.cancellation import CancellationToken, CancelledError, wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.redaction import redact_diagnostic
from git_speculate.util.text import Stream
from git_speculate.verdict.judge import run_reviewer
from git_speculate.workspaces.protocol import Workspace

_MAX_CAPTURED_LENGTH = 1 << 20
_GRACE_SECONDS = 2


class CallableError(Exception):
    """The user's function raised, timed out, or returned an awaitable."""


@dataclass(frozen=True)
class _WorkspaceHandle:
    """The implementation of SandboxHandle."""

    _context: RaceContext
    _workspace: Workspace

    def run(self, command: str, *, stdin: str = "", env: Mapping[str, str] = {}) -> CommandResult:
        captured = {"stdout": "", "stderr": ""}

        def capture_lines(stream: Stream, lines: str) -> None:
            captured[stream] = (captured[stream] + lines)[-_MAX_CAPTURED_LENGTH:]

        self._context.log.write_heading(command)
        result = run_command(
            self._context, self._workspace, command, stdin=stdin, env=env, on_lines=capture_lines
        )
        return CommandResult(result.status, captured["stdout"], captured["stderr"])

    def dispatch(self, agent: str | Agent, brief: str, *, answer: Any = None) -> AgentResult:
        if isinstance(agent, str):
            agent = self._context.plan.resolve_agent(agent)
        self._context.log.write_heading(agent.name)
        reply = run_reviewer(self._context, self._workspace, agent, brief, answer)
        if error_message := reply.failure or reply.answer_error:
            raise SpeculateError("agent", error_message)
        return AgentResult(reply.text, [], reply.tokens, reply.value)


def call_user_function(
    context: RaceContext,
    function: Callable[[Evaluation], object],
    workspace: Workspace,
    answer: object,
) -> object:
    """Call `function` on a daemon thread, which a cancellation or a timeout abandons."""
    stop_event = threading.Event()
    token = CancellationToken[Reason]()
    future = Future[object]()
    result = replace(build_agent_result(context.attempt), value=answer)
    handle = _WorkspaceHandle(replace(context, token=token), workspace)

    def call_function() -> None:
        try:
            future.set_result(function(Evaluation(context.attempt.key, result, handle, stop_event)))
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # such as SystemExit, which must fail only this attempt
            future.set_exception(RuntimeError(repr(error)))

    timeout = context.options.parsed.timeout
    thread = threading.Thread(target=call_function, name="callable", daemon=True)
    thread.start()
    wait_until(lambda: future.done() or context.token.is_cancelled(), timeout.seconds)
    has_timed_out = not future.done()
    token.cancel(Reason("callable-failed", "the callable was cancelled"))
    stop_event.set()
    thread.join(_GRACE_SECONDS)
    context.token.raise_if_cancelled()
    if has_timed_out:
        raise CallableError(f"the callable timed out after {timeout}")
    error = future.exception()
    if error and not isinstance(error, CancelledError | SpeculateError):
        context.write_log(redact_diagnostic("".join(traceback.format_exception(error))))
        raise CallableError(redact_diagnostic(f"{type(error).__name__}: {error}"))
    if inspect.isawaitable(future.result()):  # which would always count as true
        raise CallableError("the callable returned an awaitable; run that with asyncio.run")
    return future.result()
