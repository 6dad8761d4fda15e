"""Validation of options, and the expansion and naming of candidates."""

import re
from copy import replace
from itertools import chain, count
from typing import NoReturn

from git_speculate.config.options import MAX_BRIEF_BYTES, NAME_PATTERN, CandidateOptions, Options
from git_speculate.util.errors import SpeculateError

MAX_CANDIDATES = 64
_MAX_COMMAND_BYTES = 100_000  # Linux refuses an argument past 128 KiB


def check_identifier(kind: str, name: str) -> None:
    """Raise unless `name`, a key or an id, is safe in a file name and in a ref."""
    if not NAME_PATTERN.fullmatch(name):
        hint = "use up to 64 letters, digits, '_' and '-', starting with a letter or digit"
        _reject_options(f"{name[:80]!r} cannot be a {kind}; {hint}")


def check_option_values(options: Options) -> None:
    """Raise ValueError, naming the key, for a value that is invalid regardless of other keys."""
    _ = options.parsed
    agent_variables = [*(*agent.env, *agent.credentials) for agent in options.agents.values()]
    for variable in options.sandbox.env + agent_variables:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            name = variable.partition("=")[0]  # the rest may be a secret, so it is not repeated
            raise ValueError(f"env: give only the name of {name!r}, and export its value")
    for key, command in _collect_commands(options).items():
        if command and ("\0" in command or len(command.encode()) > _MAX_COMMAND_BYTES):
            raise ValueError(f"{key}: a command is at most 100 kB of text; put it in a script")
        if command and re.match(r"\s*[\w./-]+\N{NO-BREAK SPACE}", command):
            raise ValueError(f"{key}: it has no-break spaces, as pasted text may; type it again")


def check_race_options(options: Options) -> None:
    """Raise unless `options` are complete and consistent enough to start a race."""
    if not options.validate.strip():
        _reject_options("no validation is set; add --validate CMD, such as --validate 'pytest -q'")
    if not options.candidates:
        _reject_options("the race has no candidates; add -a AGENT or -c KEY=COMMAND")
    if options.judge and (options.score or options.selection != "best"):
        _reject_options("--judge selects the winner; drop either it or --score and --select")
    if options.from_ and options.dirty:
        _reject_options("a race has only one starting point; drop --from or --dirty")
    if options.race and not options.from_:
        _reject_options("--race names the race of --from; add --from KEY, or use --id instead")
    for candidate in options.candidates:
        key, brief = candidate.key, options.get_brief(candidate.key)
        if candidate.command and candidate.args:
            _reject_options(f"{key} is a command, so write its args into that command")
        if candidate.agent and not brief.strip():
            _reject_options(f"{key} needs a brief; give the task as an argument or with -F FILE")
        if "\0" in brief:
            _reject_options("the brief contains NUL bytes; save it as UTF-8 text")
        if len(brief.encode()) > MAX_BRIEF_BYTES:
            _reject_options("the brief is over 1 MiB; commit the details and name their file in it")


def expand_variants(candidate: CandidateOptions, variants: list[str]) -> list[CandidateOptions]:
    """Return a copy of `candidate` per variant. The keys after the first are numbered."""
    copies = []
    for number, variant in enumerate(variants, 1):
        key = f"{candidate.key}-{number}" if candidate.key and number > 1 else candidate.key
        brief = "\n\n".join(part for part in (candidate.brief, variant) if part)
        copies.append(replace(candidate, key=key, brief=brief))
    return copies or [candidate]


def assign_candidate_keys(candidates: list[CandidateOptions]) -> None:
    """Name each candidate that has no key after its agent, and check all the keys."""
    if len(candidates) > MAX_CANDIDATES:
        _reject_options(f"a race takes at most {MAX_CANDIDATES} candidates, not {len(candidates)}")
    # Case is folded because keys become file names, and macOS folds it.
    used_keys = [candidate.key.lower() for candidate in candidates if candidate.key]
    for number, candidate in enumerate(candidates, 1):
        if bool(candidate.agent) == bool(candidate.command):
            name = candidate.key or str(number)
            _reject_options(f"candidate {name} needs either an agent or a command")
        if not candidate.key:
            name = (candidate.agent or "command").partition(":")[0]
            keys = chain([name], (f"{name}-{suffix}" for suffix in count(2)))
            candidate.key = next(key for key in keys if key.lower() not in used_keys)
            used_keys.append(candidate.key.lower())
        check_identifier("key", candidate.key)
        if used_keys.count(candidate.key.lower()) > 1:
            _reject_options(f"two candidates have the key {candidate.key!r}; rename one")


def _collect_commands(options: Options) -> dict[str, str | None]:
    commands = {"validate": options.validate, "setup": options.setup, "score": options.score}
    for number, service in enumerate(options.services):
        commands[f"services[{number}]"] = service
    for number, candidate in enumerate(options.candidates):
        commands[f"candidates[{number}].command"] = candidate.command
        commands[f"candidates[{number}].args"] = " ".join(candidate.args)
    for name, agent in options.agents.items():
        commands[f"agents.{name}.command"] = agent.command
    return commands


def _reject_options(message: str) -> NoReturn:
    raise SpeculateError("usage", message)
