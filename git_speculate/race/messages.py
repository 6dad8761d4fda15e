"""Descriptions of a result, shared by the terminal output and the reports."""

from git_speculate.race.result import Candidate, SpeculationResult, Tokens
from git_speculate.util.text import format_count, format_list, truncate_line

_BUDGET_OPTIONS = frozendict({"token-budget": "--tokens KIND=N", "cost-budget": "--max-cost USD"})


def format_verdict(candidate: Candidate) -> str:
    is_runner_up = candidate.accepted and candidate.status == "rejected"
    return "runner-up" if is_runner_up else candidate.status


def format_tokens(tokens: Tokens) -> str:
    """Return the total of `tokens`, with a plus sign if it is a lower bound."""
    if tokens.complete:
        return f"{tokens.total:,}"
    return f"{tokens.total:,}+" if tokens.total else "-"


def describe_evidence(result: SpeculationResult, winner: Candidate) -> str:
    if winner.needs_own:
        paths = format_list(winner.needs_own)
        return f"it passes only with its own version of {paths}; read that change before you merge"
    if winner.evidence == "unproven":
        cause = "the validation passes without its change too, and it has no test that fails there"
        return f"{cause}; read the diff before you merge"
    if result.baseline_check and result.baseline_check.status == "fails":
        return "the validation fails on the baseline, and passes with its change"
    return "its tests fail on the baseline's code, and pass on its own"


def get_candidate_messages(candidate: Candidate, result: SpeculationResult) -> list[str]:
    messages = []
    # The table already shows that a rival won, and the race's own message why it stopped.
    is_redundant = candidate.reason_code in ("rival-won", "runner-up")
    if candidate.reason and not is_redundant and candidate.reason != result.error:
        messages.append(candidate.reason)
    if candidate.review and candidate.review.approved:
        messages.append(f"approved: {candidate.review.reason}")
    tests = format_list(candidate.changes.tests if candidate.changes else [])
    if candidate.fails_old_tests:
        messages.append(f"it fails the existing tests, unless they have its change to {tests}")
    elif tests:
        messages.append(f"it changed tests or their settings: {tests}")
    if command := candidate.validated_with:
        messages.append(f"it passed `{truncate_line(command)}`, in place of the race's validation")
    if paths := format_list(candidate.changed_by_validation):
        messages.append(f"the validation changed {paths}, and its commit lacks that change")
    if hosts := candidate.blocked_hosts:
        hint = f"if it needs that, race with --allow {truncate_line(hosts[0])}"
        messages.append(f"the gateway blocked {format_list(hosts)}; {hint}")
    if work := candidate.uncommitted:
        files = format_count(work.files, "file")
        messages.append(f"its uncommitted work on {files} is saved in {work.ref}")
    if paths := format_list(candidate.unsaved):
        messages.append(f"too large or unreadable, and so only in its worktree: {paths}")
    if candidate.cleanup == "pending":
        messages.append(f"its sandbox {candidate.resource_id} may still exist")
    return messages


def get_race_messages(result: SpeculationResult) -> dict[str, str]:
    """Return the messages about the race as a whole, by topic."""
    messages = {}
    if result.error:
        messages["stopped"] = result.error
    if result.judgement:
        messages["judge"] = result.judgement.reason
    check = result.baseline_check
    if check and check.status == "passes" and result.winner and not result.winner.evidence:
        messages["baseline"] = "the validation passes there too, so a win proves little"
    if check and check.status == "fails" and result.status == "no-winner":
        logs = f"git speculate logs baseline --race {result.id}"
        messages["baseline"] = f"the validation fails there too; if it should not, see `{logs}`"
    if result.quota and result.quota.reset_at:
        messages["quota"] = f"the first limit resets at {result.quota.reset_at}"
    if result.host.changed:
        messages["checkout"] = "it changed during the race"
    return messages


def suggest_next_command(result: SpeculationResult) -> str:
    if result.integration and result.integration.merge_command:
        return truncate_line(result.integration.merge_command, 2000)
    return f"git speculate {_suggest_next_subcommand(result)}"


def _suggest_next_subcommand(result: SpeculationResult) -> str:
    race = result.id
    has_open_sandbox = any(candidate.cleanup == "pending" for candidate in result.candidates)
    if result.status == "running":
        return f"show --watch {race}"
    if result.merged:
        return f"clean {race}"
    if result.status == "winner":
        return f"check {race}"
    if result.status == "interrupted" or has_open_sandbox:
        return f"recover --resume {race}"
    if result.status == "budget-exhausted":
        return f"resume {race} {_BUDGET_OPTIONS.get(str(result.reason_code), '--attempts N')}"
    if result.quota and result.quota.reset_at:
        return f"resume --wait {race}"
    started_keys = [candidate.key for candidate in result.candidates if candidate.attempt]
    is_unjudged = result.judgement and not result.judgement.key
    if result.reason_code == "cannot-run":
        return "doctor"
    if result.status == "no-winner" and started_keys and not is_unjudged:
        if validated := [entry.key for entry in result.candidates if entry.validated_with]:
            return f"pick {validated[0]} --race {race}"
        return f"logs {started_keys[0]} --race {race}"
    return f"resume {race}"
