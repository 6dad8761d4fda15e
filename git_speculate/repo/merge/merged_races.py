"""Detection of the races whose winners the user has merged, squashed or rebased.

Each git command covers all the races, so a thousand races take only a few commands. A *change* is a
line for `git diff-tree --stdin`: a commit, or a commit and another to compare it with.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from git_speculate.race.state import BRANCH_PREFIX, Race
from git_speculate.repo.git import encode_lines, encode_revision_range
from git_speculate.repo.repository import Repository

type _FileVersions = dict[str, str]  # the mode and object id that a change gives each path


class _Winner(NamedTuple):
    """A winning commit, and the tips of the user's branches on which it counts as merged."""

    race_id: str
    baseline: str
    commit: str
    target_tips: frozenset[str]

    @property
    def squashed_change(self) -> str:
        return f"{self.commit} {self.baseline}"


def find_merged_race_ids(repo: Repository, races: Iterable[Race]) -> set[str]:
    """Return the ids of the `races` whose winner is on the current or the starting branch."""
    winners = _collect_winners(repo, [race for race in races if race.winner])
    if not winners:
        return set()
    graph = _CommitGraph(repo, winners)
    merged = {winner for winner in winners if graph.can_reach(winner.target_tips, winner.commit)}
    merged |= _find_copied_winners(repo, graph, winners - merged)
    return {winner.race_id for winner in merged}


def _collect_winners(repo: Repository, races: list[Race]) -> set[_Winner]:
    if not races:
        return set()
    branches = repo.list_refs("refs/heads")
    current_ref = repo.git.try_read_text("symbolic-ref", "--quiet", "HEAD")
    detached_head = None if current_ref else repo.resolve_commit("HEAD")
    winners = []
    for race in races:
        start_branch = race.host.before.branch
        refs = [current_ref, start_branch and f"refs/heads/{start_branch}"]
        tips = {branches.get(ref) for ref in refs if ref and BRANCH_PREFIX not in ref}
        if start_branch is None:  # otherwise, HEAD is detached only to inspect some commit
            tips.add(detached_head)
        commit = race.latest_attempts[str(race.winner)].commit
        if commit and (target_tips := frozenset(filter(None, tips))):
            winners.append(_Winner(race.id, race.root_commit, commit, target_tips))
    # The state of a race can be fetched without its commits.
    types = repo.git.read_object_types({*(winner.baseline, winner.commit) for winner in winners})
    return {item for item in winners if types[item.baseline] == types[item.commit] == "commit"}


class _CommitGraph:
    """The commits since the oldest baseline, and which of the winners' tips reach each."""

    def __init__(self, repo: Repository, winners: set[_Winner]) -> None:
        baselines = {winner.baseline for winner in winners}
        tips = baselines | {*(winner.commit, *winner.target_tips) for winner in winners}
        merge_base = repo.git.try_read_text("merge-base", "--octopus", *baselines)
        revisions = encode_revision_range(tips, *filter(None, [merge_base]))
        # A set of tips is a bit mask, which keeps a long history small.
        self._tip_bits = {tip: 1 << index for index, tip in enumerate(tips)}
        self._reachability_masks = defaultdict(int, self._tip_bits)
        self.parents: dict[str, list[str]] = {}
        command = ("rev-list", "--topo-order", "--parents", "--stdin")
        for line in repo.git.read_lines(*command, stdin=revisions):  # children come first
            commit, *parents = line.split(" ")
            self.parents[commit] = parents
            for parent in parents:
                self._reachability_masks[parent] |= self._reachability_masks[commit]

    def can_reach(self, tips: Iterable[str], commit: str) -> bool:
        return any(self._reachability_masks[commit] & self._tip_bits[tip] for tip in tips)

    def filter_later_commits(self, winner: _Winner, commits: list[str]) -> list[str]:
        """Return the `commits` that the user's branches have gained since `winner`'s baseline."""
        reachable = (commit for commit in commits if self.can_reach(winner.target_tips, commit))
        return [commit for commit in reachable if not self.can_reach([winner.baseline], commit)]

    def list_winner_commits(self, winner: _Winner) -> list[str]:
        """Return the commits of `winner` that a rebase would copy."""
        commits = []
        commit = winner.commit
        while self.parents.get(commit) and not self.can_reach([winner.baseline], commit):
            if len(self.parents[commit]) == 1:
                commits.append(commit)
            commit = self.parents[commit][0]
        return commits


def _find_copied_winners(
    repo: Repository, graph: _CommitGraph, winners: set[_Winner]
) -> set[_Winner]:
    """Return the `winners` whose changes are repeated by later commits of the user's."""
    tips = {*winner.target_tips for winner in winners}
    user_commits = [commit for commit in graph.parents if graph.can_reach(tips, commit)]
    if not user_commits:
        return set()
    changes = {*(item.squashed_change, *graph.list_winner_commits(item)) for item in winners}
    versions = _read_file_versions(repo, changes.union(user_commits))
    commits_by_version, commits_by_paths = defaultdict(list), defaultdict(list)
    for commit in user_commits:
        commits_by_paths[frozenset(versions[commit])].append(commit)
        for version in versions[commit].items():
            commits_by_version[version].append(commit)

    copied_winners = set()
    similar_commits = {}
    for winner in winners:
        copies = [commits_by_version[item] for item in versions[winner.squashed_change].items()]
        if copies and all(graph.filter_later_commits(winner, commits) for commits in copies):
            copied_winners.add(winner)
            continue
        # If the user has changed those files too, only the patch is the same. Patches are costly,
        # so they are compared only between changes to the same paths.
        for change in (winner.squashed_change, *graph.list_winner_commits(winner)):
            commits = commits_by_paths[frozenset(versions[change])]
            if commits := graph.filter_later_commits(winner, commits):
                similar_commits[winner, change] = commits

    compared = {*(change, *commits) for (_, change), commits in similar_commits.items()}
    patch_ids = _compute_patch_ids(repo, compared)
    copied_changes = defaultdict(set)
    for (winner, change), commits in similar_commits.items():
        if change in patch_ids and patch_ids[change] in map(patch_ids.get, commits):
            copied_changes[winner].add(change)
    for winner, copied in copied_changes.items():
        own_commits = {commit for commit in graph.list_winner_commits(winner) if versions[commit]}
        is_rebased = own_commits and own_commits <= copied
        if is_rebased or winner.squashed_change in copied:
            copied_winners.add(winner)
    return copied_winners


def _read_file_versions(repo: Repository, changes: Iterable[str]) -> dict[str, _FileVersions]:
    versions: dict[str, _FileVersions] = defaultdict(dict)
    for batch in _split_into_batches(changes):
        command = ("diff-tree", "--stdin", "--always", "-r", "-z")
        records = iter(repo.git.read_records(*command, stdin=encode_lines(batch.values())))
        for record in records:
            if not record.startswith(":"):
                files = versions[batch[record]]
                continue
            _, mode, _, oid, _ = record.split(" ")
            files[next(records)] = f"{mode} {oid}"
    return versions


def _compute_patch_ids(repo: Repository, changes: Iterable[str]) -> dict[str, str]:
    patch_ids = {}
    for batch in _split_into_batches(changes):
        command = ("diff-tree", "--stdin", "-p", "--unified=0", "--full-index")
        patches = repo.git.run(*command, stdin=encode_lines(batch.values())).stdout
        for line in repo.git.read_lines("patch-id", "--stable", stdin=patches):
            patch_id, commit = line.split(" ")
            patch_ids[batch[commit]] = patch_id
    return patch_ids


def _split_into_batches(changes: Iterable[str]) -> list[dict[str, str]]:
    """Group `changes` so that their first commits, by which git labels them, are unique keys.

    Git also keeps the second commit of a pair as the first one's parent, so pairs are separate.
    """
    batches: defaultdict[tuple[bool, int], dict[str, str]] = defaultdict(dict)
    counts: Counter[tuple[bool, str]] = Counter()
    for change in changes:
        commit, _, base = change.partition(" ")
        is_pair = bool(base)
        batches[is_pair, counts[is_pair, commit]][commit] = change
        counts[is_pair, commit] += 1
    return list(batches.values())
