"""Transitions that count usage and enforce the budget."""

from copy import replace

from msgspec.structs import asdict

from git_speculate.config.options import Budget
from git_speculate.race.result import AgentUsage, Tokens
from git_speculate.race.state import Race, Reason, replace_attempt, replace_last_turn
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import format_cost


def record_turn_usage(race: Race, name: str, usage: AgentUsage) -> Race:
    """Record `usage`, the running total of the attempt's current turn."""
    race = replace_last_turn(race, name, tokens=usage.tokens, cost=usage.cost)
    if usage.model:
        race = replace_attempt(race, name, model=usage.model, subscription=usage.subscription)
    return enforce_budget(race)


def record_review_usage(race: Race, previous: AgentUsage, current: AgentUsage) -> Race:
    """Add the usage of a reviewer, judge or callable's agent from `previous` to `current`."""
    tokens = (race.review_tokens or Tokens()) + current.tokens.since(previous.tokens)
    cost = race.review_cost
    if current.cost is not None:
        cost = (cost or 0) + current.cost - (previous.cost or 0)
    return enforce_budget(replace(race, review_tokens=tokens, review_cost=cost))


def enforce_budget(race: Race) -> Race:
    """Stop the race if a limit on tokens or cost has been reached."""
    reason = _get_token_limit_reason(race) or get_cost_limit_reason(race)
    return stop_for_budget(race, reason) if reason else race


def stop_for_budget(race: Race, reason: Reason) -> Race:
    """Stop `race` because its own budget, or that of its batch, is spent."""
    if race.winner or race.stop:
        return race
    return replace(race, stop="budget", error=reason.text, error_code=reason.code)


def sum_known_costs(race: Race) -> float:
    """Return the cost of the usage that has a price."""
    costs = (turn.cost or 0 for attempt in race.attempts for turn in attempt.turns)
    return sum(costs, race.review_cost or 0)


def get_cost_limit_reason(race: Race) -> Reason | None:
    """Return why the cost limit is reached, or None. It includes reviewers and judges."""
    if race.error_code == "cost-budget":
        return Reason("cost-budget", str(race.error))
    limit, spent = race.budget.cost, sum_known_costs(race)
    if not limit or spent < limit:
        return None
    amounts = f"{format_cost(spent)} of {format_cost(limit)}"
    return Reason("cost-budget", f"the cost budget is spent ({amounts})")


def get_admission_denial_reason(race: Race) -> Reason | None:
    """Return why the budget allows no further attempt, or None."""
    limit = race.budget.attempts
    if limit and len(race.attempts) >= limit:
        amounts = f"{len(race.attempts)} of {limit}"
        return Reason("attempt-budget", f"the attempts budget is spent ({amounts})")
    return get_unknown_usage_reason(race)


def get_unknown_usage_reason(race: Race) -> Reason | None:
    """Return why a limit cannot be enforced, unless an attempts limit bounds the race."""
    if race.budget.attempts:
        return None
    if race.budget.token_limits and not race.tokens.complete:
        message = "token usage is unknown, so the token budget cannot be enforced"
    elif race.budget.cost and race.cost is None and race.tokens != Tokens():
        message = "the cost is unknown, so the cost budget cannot be enforced"
    else:
        return None
    return Reason("usage-unknown", f"{message}; set a limit with --attempts")


def increase_budget(current: Budget, requested: Budget) -> Budget:
    """Return `current` with the totals in `requested`. Raise if one would decrease."""
    for name, new in asdict(requested).items():
        old = getattr(current, name)
        if new is not None and (new <= 0 or new < (old or 0)):
            message = f"the {name} limit is {old}; give a higher total, not {new}"
            raise SpeculateError("usage", message)
    return replace(current, **{name: new for name, new in asdict(requested).items() if new})


def select_increased_limits(current: Budget, requested: Budget) -> Budget:
    """Return the limits in `requested` that exceed those in `current`."""
    limits = asdict(requested).items()
    return Budget(**{key: new for key, new in limits if (new or 0) > (getattr(current, key) or 0)})


def _get_token_limit_reason(race: Race) -> Reason | None:
    for kind, limit in race.budget.token_limits.items():
        if (spent := getattr(race.tokens, kind)) >= limit:
            amounts = f"{spent:,} of {limit:,}"
            return Reason("token-budget", f"the {kind} token budget is spent ({amounts})")
    return None
