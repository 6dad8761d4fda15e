"""`stats`: win rates, durations and costs over the finished races."""

from collections import Counter, defaultdict
from statistics import median

from msgspec import Struct

from git_speculate.race.state import Attempt, Race
from git_speculate.repo.merge.merged_races import find_merged_race_ids
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import load_all_races


class AgentStats(Struct, rename="camel"):
    """One agent's statistics. A command candidate is counted under its key.

    `finished` excludes the entries that were cancelled or stopped by a limit, which do not measure
    the agent. The rate and the medians cover the finished entries, and the sums cover all.
    """

    agent: str
    entries: int
    finished: int
    passed: int
    wins: int
    merged: int  # of its wins
    pass_rate: float | None
    median_seconds: float | None
    median_tokens: float | None
    tokens: int
    cost: float | None  # US dollars at list prices, of the entries that have a price


class Stats(Struct, rename="camel"):
    """The statistics of all finished races."""

    races: int
    won: int
    merged: int
    rescued: int  # won although another candidate had finished without passing
    agents: list[AgentStats]


def compute_race_stats(repo: Repository) -> Stats:
    races = [stored.race for stored in load_all_races(repo)[0] if stored.race.finished]
    won_races = [race for race in races if race.winner]
    merged_ids = find_merged_race_ids(repo, races)
    attempts = defaultdict(list)
    for race in races:
        for attempt in race.attempts:
            attempts[_get_agent_name(race, attempt.key)].append(attempt)
    winners = {race.id: _get_agent_name(race, race.winner) for race in races if race.winner}
    wins = Counter(winners.values())
    merges = Counter(name for race_id, name in winners.items() if race_id in merged_ids)
    names = sorted(attempts, key=lambda name: (-wins[name], name))
    agents = [_build_agent_stats(name, attempts[name], wins[name], merges[name]) for name in names]
    rescued_count = sum(any(map(_has_failed, race.attempts)) for race in won_races)
    return Stats(len(races), len(won_races), len(merged_ids), rescued_count, agents)


def _get_agent_name(race: Race, key: str) -> str:
    return race.agents[key] or key


def _is_finished(attempt: Attempt) -> bool:
    return attempt.verdict in ("accepted", "rejected", "failed") and not attempt.is_retryable


def _has_failed(attempt: Attempt) -> bool:
    return _is_finished(attempt) and attempt.verdict != "accepted"


def _build_agent_stats(agent: str, attempts: list[Attempt], wins: int, merges: int) -> AgentStats:
    finished = list(filter(_is_finished, attempts))
    pass_count = sum(attempt.verdict == "accepted" for attempt in finished)
    token_totals = [attempt.tokens.total for attempt in finished if attempt.tokens.complete]
    costs = [attempt.cost for attempt in attempts if attempt.cost is not None]
    return AgentStats(
        agent,
        entries=len(attempts),
        finished=len(finished),
        passed=pass_count,
        wins=wins,
        merged=merges,
        pass_rate=pass_count / len(finished) if finished else None,
        median_seconds=median(attempt.seconds or 0 for attempt in finished) if finished else None,
        median_tokens=median(token_totals) if token_totals else None,
        tokens=sum(attempt.tokens.total for attempt in attempts),
        cost=sum(costs) if costs else None,
    )
