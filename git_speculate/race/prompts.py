"""The prompts that agents receive, and the parsing of their typed answers.

An answer is the reply's last line, after a random tag. No text in the prompt can forge an answer,
because the tag is generated after that text is fixed.
"""

from typing import Any

import msgspec

from git_speculate.config.options import CALLABLE_PLACEHOLDER, Options
from git_speculate.race.state import Outcome

_REPAIR_PROMPT = "Your work so far is in the working directory, and it was rejected. Repair it."


def build_turn_prompt(
    options: Options, key: str, rejection: Outcome | None, *, include_rules: bool
) -> str:
    """Return the brief of `key`, the rules if `include_rules`, and the `rejection` to repair."""
    prompt = options.get_brief(key)
    if include_rules:
        prompt += f"\n\n{_format_rules(options)}"
    if rejection and rejection.reason:
        prompt += f"\n\n{_REPAIR_PROMPT}\n\n{rejection.feedback or rejection.reason.text}\n"
    return prompt


def build_follow_up_brief(previous_brief: str, brief: str) -> str:
    """Return `brief` with `previous_brief`, which the agent may no longer have in its context."""
    separator = "This goes on from the work in the working directory, whose task was:"
    return "\n\n".join([brief, separator, previous_brief])


def build_answer_instructions(tag: str, answer_type: Any) -> str:
    """Return the end of a prompt, which requests an `answer_type` as JSON after `tag`."""
    schema = msgspec.json.encode(msgspec.json.schema(answer_type)).decode()
    return (
        f"\n\nMake the last line of your reply the word {tag}, a space, and your answer as JSON "
        "on that same line. Use that word nowhere else. "
        f"The answer must fit this JSON Schema:\n{schema}\n"
    )


def parse_typed_answer(reply: str, tag: str, answer_type: Any) -> Any:
    """Return the `answer_type` that follows `tag` in `reply`, or raise ValueError."""
    # Models often put the line in backticks, or in a code block.
    lines = [line.strip().strip("`") for line in reply.split("\n") if line.strip("` \t\r")]
    answer_lines = [line for line in lines if line.startswith(f"{tag} ")]
    if len(answer_lines) != 1 or answer_lines[0] != lines[-1]:
        raise ValueError("the reply does not end in exactly one answer line")
    try:
        return msgspec.json.decode(answer_lines[0].removeprefix(tag), type=answer_type)
    except msgspec.DecodeError as error:
        raise ValueError(f"the answer does not match the schema: {error}") from None


def _format_rules(options: Options) -> str:
    rules = ["Nobody can answer questions, so decide for yourself and finish the work."]
    if options.validate != CALLABLE_PLACEHOLDER:
        rules.append(
            f"It is accepted if this command passes:\n\n{_indent_text(options.validate)}\n"
        )
    if options.uses_fresh_validation:
        rules.append(
            "It is validated on a clean checkout of your commit. Files that you have not "
            "committed and packages that you have installed are not there, so declare any new "
            "dependency in the project's manifest."
        )
    if options.protect:
        globs = _indent_text("\n".join(options.protect))
        rules.append(f"Do not add, change or delete a path that matches these:\n\n{globs}\n")
    if not options.edit_tests:
        rules.append(
            "If tests fail now, make them pass as they are, without changing them or the test "
            "runner's settings."
        )
    rules += [
        "Add a test that fails without your change and passes with it, unless there is one "
        "already. Test behaviour that any right solution would have, not the insides of yours.",
        "Commit all your work, with a message that says what changed and why.",
    ]
    return "\n".join(["The rules for your work:", *(f"- {rule}" for rule in rules)])


def _indent_text(text: str) -> str:
    return "\n".join(f"      {line}" for line in text.strip().split("\n"))
