"""The merge guard's entry point.

The hooks run this module with the id of a commit that is being merged, and the candidates' refs
that point to it or reach it. It runs inside `git merge`, so it must import nothing slow.
"""

import re
import sys

from git_speculate.race.state import BRANCH_PREFIX
from git_speculate.repo.merge.integration import get_merge_rejection_reason
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import FETCH_RACES_COMMAND, find_attempt_for_branch
from git_speculate.util.text import truncate_line

# Python exits with neither status when it crashes.
_EXIT_MERGE_REFUSED = 65
_EXIT_MERGE_UNCHECKED = 70

_ATTEMPT_REF_PATTERN = re.compile(r"refs/outpost[^/]*/attempts/([^/]+/[^/]+/\d+)/")


def main(commit: str, *refs: str) -> int:
    try:
        reason = _get_rejection_reason(Repository(), commit, refs)
    except Exception as error:  # a bug in the guard must not block the user's merge
        _emit_message(f"this merge is unchecked: {truncate_line(str(error), 500)}")
        return _EXIT_MERGE_UNCHECKED
    if not reason:
        return 0
    _emit_message(f"merge refused: {truncate_line(reason, 700)}. GIT_SPECULATE_ALLOW=1 overrides.")
    return _EXIT_MERGE_REFUSED


def _get_rejection_reason(repo: Repository, commit: str, refs: tuple[str, ...]) -> str | None:
    """Return why `commit` must not be merged, or None if it may be."""
    if repo.is_ancestor(commit, "HEAD"):
        return None
    validated_reasons, other_reasons = [], []
    for branch in dict.fromkeys(map(_parse_candidate_branch, refs)):
        stored_race, attempt = find_attempt_for_branch(repo, branch)
        if stored_race is None:
            cause = f"the race of {branch} is not here, so nothing shows that it passed"
            other_reasons.append(f"{cause}; run `{FETCH_RACES_COMMAND}`")
            continue
        race = stored_race.race
        if repo.resolve_commit(race.root_commit) and repo.is_ancestor(commit, race.root_commit):
            continue  # `commit` predates the race
        if attempt is None:
            other_reasons.append(f"{branch} never passed validation")
        elif attempt.is_mergeable and attempt.commit:
            reason = get_merge_rejection_reason(repo, race, attempt.branch, commit, attempt.commit)
            if reason is None:  # rivals can create the same commit, and one that passed is enough
                return None
            validated_reasons.append(reason)
        else:
            detail = f" ({attempt.reason.splitlines()[0]})" if attempt.reason else ""
            other_reasons.append(f"{attempt.branch} never passed validation{detail}")
    return next(iter(validated_reasons + other_reasons), None)


def _parse_candidate_branch(ref: str) -> str:
    """Return the candidate's branch for a local, remote-tracking or attempt `ref`."""
    match = _ATTEMPT_REF_PATTERN.match(ref)
    return BRANCH_PREFIX + (match[1] if match else ref.partition(BRANCH_PREFIX)[2])


def _emit_message(message: str) -> None:
    print(f"git-speculate: {message}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
