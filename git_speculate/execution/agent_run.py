"""Runs an agent once: its route to the model, its files, its usage and its reply."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from git_speculate.agents.builtin import build_agent_launch, format_epoch_seconds
from git_speculate.agents.protocol import MAX_REPLY_LENGTH, Agent, Launch
from git_speculate.agents.shell_scripts import (
    archive_user_files,
    build_agent_cleanup_script,
    build_agent_prelude,
    build_session_dump_script,
    build_unpack_script,
    substitute_gateway_url,
    substitute_real_credentials,
)
from git_speculate.execution.commands import (
    SIGNAL_STATUS_OFFSET,
    CommandExit,
    open_gateway_connection,
    run_command,
)
from git_speculate.execution.context import TaskContext
from git_speculate.execution.conversations import restore_conversation, save_conversation
from git_speculate.execution.network import GatewayPolicy
from git_speculate.execution.output import OutputReader
from git_speculate.execution.runtime import format_unknown_price_error
from git_speculate.execution.usage import UsageTracker
from git_speculate.gateway.access_rules import HostList
from git_speculate.gateway.proxy_environment import GATEWAY_CA_FILE_NAME, build_ca_trust_script
from git_speculate.race.prompts import build_answer_instructions, parse_typed_answer
from git_speculate.race.result import AgentUsage, Quota, Tokens
from git_speculate.util.cancellation import CancelledError
from git_speculate.util.text import strip_control_characters, truncate_line
from git_speculate.workspaces.protocol import SandboxShell


@dataclass(frozen=True)
class AgentReply:
    """The result of one run of an agent."""

    text: str
    tokens: Tokens
    failure: str | None = None
    quota: Quota | None = None
    is_retryable: bool = False  # the agent did not cause the failure
    value: Any = None  # the typed answer
    answer_error: str | None = None  # why the typed answer is missing


@dataclass
class AgentRun:
    """One run of `agent` in `shell`. Its credential placeholders and routes expire with it.

    `on_usage` receives each new running total, and the final one however the run ends. An agent
    that can resume a conversation continues the one in `conversation_directory`, and saves its own
    there however the run ends.
    """

    context: TaskContext
    shell: SandboxShell
    agent: Agent
    on_usage: Callable[[AgentUsage], None]
    conversation_directory: Path | None = None

    def __post_init__(self) -> None:
        runtime = self.context.runtime
        self._connection = open_gateway_connection(self.context, self.shell)
        launch = build_agent_launch(self.agent, runtime.launch_context)
        self._secrets = launch.all_secrets()
        self.context.secrets.add_credentials(self._secrets)
        self._uses_gateway = bool(launch.routes) and self._connection.has_gateway
        self._ca_trust_script = ""
        self._launch = self._route_launch(launch)
        self._transcript = self.agent.transcript()
        self._prices = runtime.prices.bind_model_provider(launch.model)
        self._usage = UsageTracker(launch, self._transcript, self._prices, self.on_usage)
        self._traffic = self._connection.create_recorder(self._prices, self._usage.set_metered)

    def run(self, prompt: str, answer_type: Any = None) -> AgentReply:
        """Run the agent on `prompt`. With `answer_type`, ask for an answer of that type."""
        launch, transcript = self._launch, self._transcript
        prelude, env = build_agent_prelude(launch, follow_session=not self._uses_gateway)
        tag = f"ANSWER-{os.urandom(8).hex()}"
        if answer_type is not None:
            prompt += build_answer_instructions(tag, answer_type)
            env["SPECULATE_ANSWER"] = tag
        if launch.copies:
            self.shell.run_internal_script(build_unpack_script(archive_user_files(launch.copies)))
        command = launch.resume if self._restore_conversation() else launch.command

        is_transcript_complete = False
        try:
            try:
                result = self._run_command(prelude + self._ca_trust_script + command, prompt, env)
            except CancelledError:
                self._collect_session()
                raise
            self._collect_session()
            was_killed = result.status is None or result.status > SIGNAL_STATUS_OFFSET
            if transcript.failure or not was_killed:
                is_transcript_complete = transcript.counted_all
        finally:
            tokens = self._usage.finalize_usage(self._traffic.final_usage, is_transcript_complete)

        text = self.context.secrets.redact_secrets(transcript.text)
        reply = AgentReply(strip_control_characters(text[-MAX_REPLY_LENGTH:]).strip(), tokens)
        has_finished = transcript.finished and result.status is not None
        if transcript.failure or (result.error_message and not has_finished):
            return self._classify_failure(reply, result)
        if answer_type is None:
            return reply
        try:
            return replace(reply, value=parse_typed_answer(text, tag, answer_type))
        except ValueError as error:
            return replace(reply, answer_error=truncate_line(str(error)))

    def _route_launch(self, launch: Launch) -> Launch:
        """Return `launch` routed through the gateway, or with real credentials if there is none."""
        if not self._uses_gateway:
            return substitute_real_credentials(launch)
        proxy_env = self._connection.start_proxy()
        launch = substitute_gateway_url(launch, proxy_env["SPECULATE_GATEWAY"])
        files = dict(launch.files)
        if any(route.is_intercepted for route in launch.routes):
            authority = self.context.runtime.gateway.certificate_authority
            files[GATEWAY_CA_FILE_NAME] = authority.certificate_pem
            # Only for a built-in agent is it known which program makes the requests.
            self._ca_trust_script = build_ca_trust_script(for_all_programs=not launch.is_built_in)
        return replace(launch, env={**launch.env, **proxy_env}, files=files)

    def _run_command(self, command: str, prompt: str, env: dict[str, str]) -> CommandExit:
        self._connection.forward_agent_ports(self._launch)
        rules = self._connection.build_agent_rules(self._launch, self._get_budget_denial)
        return run_command(
            self.context,
            self.shell,
            command,
            stdin=prompt,
            env=env,
            transcript=self._transcript,
            idle_timeout=self.context.options.parsed.idle_timeout,
            on_lines=lambda *_: self._usage.report_usage(),
            policy=GatewayPolicy(rules, self._traffic, HostList(self._launch.dispensable_hosts)),
        )

    def _get_budget_denial(self, model: str | None) -> str | None:
        """Return why the gateway must deny a request for `model`, or None."""
        if reason := self.context.token.reason:
            return reason.text
        if self.context.options.budget.cost and model and not self._prices.has_price(model):
            return format_unknown_price_error(model)
        return None

    def _restore_conversation(self) -> bool:
        """Copy the saved conversation into the sandbox. Return whether there is one."""
        launch, directory = self._launch, self.conversation_directory
        if not directory or not (launch.copies or launch.conversation):
            return False
        if not restore_conversation(self.shell, launch, directory, self.agent.name):
            return False
        self._run_into_transcript(build_session_dump_script(launch))
        self._usage.exclude_earlier_turns()
        return True

    def _collect_session(self) -> None:
        """Save the conversation, and pass the usage in the session files to the transcript."""
        launch, directory = self._launch, self.conversation_directory
        if directory and launch.conversation:
            secrets = [*self.context.runtime.secrets, *self._secrets]
            save_conversation(self.shell, launch, directory, self.agent.name, secrets)
        self._run_into_transcript(build_agent_cleanup_script(launch))

    def _run_into_transcript(self, script: str) -> None:
        if script:
            output = OutputReader(self.context.log, self.context.secrets, self._transcript.read)
            with closing(output):
                self.shell.run_internal_script(f"{script}\ntrue", output)

    def _classify_failure(self, reply: AgentReply, result: CommandExit) -> AgentReply:
        """Add the failure to `reply`: retryable, or with a quota, unless the agent caused it."""
        name, launch, transcript = self.agent.name, self._launch, self._transcript
        http_failure = self._traffic.last_failure
        if denial := self._traffic.budget_denial:
            return replace(reply, failure=f"{name} was stopped: {denial}", is_retryable=True)
        if http_failure and not http_failure.is_from_service:
            return replace(reply, failure=http_failure.message, is_retryable=True)

        if transcript.failure:
            failure = truncate_line(transcript.failure, 1000)
        else:
            failure = result.format_error("the command" if name == "command" else name)
        if launch.is_built_in and transcript.hopeless:
            fix = f"log in to {name} again" if launch.uses_login else "correct that credential"
            hint = f"{fix}, and `git speculate resume` goes on"
            failure += f"; it used {truncate_line(str(launch.account), 300)}; {hint}"
            return replace(reply, failure=failure, is_retryable=True)
        if http_failure and http_failure.status == 401:
            return replace(reply, failure=failure, is_retryable=True)

        quota = transcript.quota if result.status is not None else None
        if http_failure and http_failure.is_transient:
            quota = quota or Quota(http_failure.message)
            if http_failure.retry_after and not quota.reset_at:
                reset_time = time.time() + http_failure.retry_after
                quota = Quota(quota.message, format_epoch_seconds(reset_time))
        if quota:
            quota = Quota(truncate_line(quota.message, 500), quota.reset_at)
        return replace(reply, failure=failure, quota=quota)
