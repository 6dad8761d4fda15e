"""Similarity of the candidates' diffs. Attempts that agree are more often correct."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from git_speculate.race.state import DiffMetrics
from git_speculate.race.test_files import is_documentation_file

_TOKEN_PATTERN = re.compile(r"\w+|[^\w\s]")
_STRING_LITERAL_PATTERN = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_SLASH_COMMENT_PATH_PATTERN = re.compile(
    r"\.([cm]?[jt]sx?|go|rs|java|kts?|scala|swift|cs|php|dart|[ch](c|h|pp|xx)?|s?css|proto)$"
)
_DASH_COMMENT_PATH_PATTERN = re.compile(r"\.(sql|lua|hs|elm)$")
# A string is matched too, so that a comment marker inside one is skipped.
_SLASH_COMMENT_PATTERN = re.compile(
    rf"({_STRING_LITERAL_PATTERN})|//.*|/\*.*?(?:\*/|$)|^\s*\*(?: .*|/|$)"
)
_DASH_COMMENT_PATTERN = re.compile(rf"({_STRING_LITERAL_PATTERN})|--.*")
_HASH_COMMENT_PATTERN = re.compile(rf"({_STRING_LITERAL_PATTERN})|(?:^|\s)#.*")
_MAX_LINE_LENGTH = 2000


class DiffLine(NamedTuple):
    """One added or deleted line of a file that is not a test."""

    path: str
    is_added: bool
    text: str


class DiffFeatures(NamedTuple):
    """A diff, without its tests, reduced to what the ranking needs."""

    tokens: frozenset[tuple[str, bool, str]]  # each with its file, and whether it was added
    line_count: int


def extract_diff_features(lines: Iterable[DiffLine], extra_line_count: int = 0) -> DiffFeatures:
    """Tokenize `lines`. `extra_line_count` stands for changes without lines, as in binary files."""
    tokens = set()
    count = extra_line_count
    for path, is_added, text in lines:
        count += 1
        for token in _TOKEN_PATTERN.findall(_strip_comment(path, text[:_MAX_LINE_LENGTH])):
            tokens.add((path, is_added, token))
    return DiffFeatures(frozenset(tokens), count)


def compute_diff_metrics(features_by_attempt: Mapping[str, DiffFeatures]) -> dict[str, DiffMetrics]:
    """Return each attempt's metrics. Agreement is the sum of its Jaccard similarities to others."""
    # Rivals often make identical changes, which are compared only once.
    counts = Counter(features.tokens for features in features_by_attempt.values())
    agreements = {}
    for tokens in counts:
        others = counts - Counter([tokens])
        total = sum(
            count * _compute_jaccard_similarity(tokens, other) for other, count in others.items()
        )
        agreements[tokens] = round(total, 9)  # so that the order of the sum breaks no tie
    metrics = {}
    for name, features in features_by_attempt.items():
        changes_code = any(not is_documentation_file(path) for path, _, _ in features.tokens)
        metrics[name] = DiffMetrics(agreements[features.tokens], features.line_count, changes_code)
    return metrics


def _compute_jaccard_similarity(left: frozenset[object], right: frozenset[object]) -> float:
    shared_count = len(left & right)
    return shared_count / (len(left) + len(right) - shared_count) if shared_count else 0


def _strip_comment(path: str, line: str) -> str:
    if is_documentation_file(path):
        return line
    if _SLASH_COMMENT_PATH_PATTERN.search(path):
        return _SLASH_COMMENT_PATTERN.sub(r"\1", line)
    if _DASH_COMMENT_PATH_PATTERN.search(path):
        return _DASH_COMMENT_PATTERN.sub(r"\1", line)
    return _HASH_COMMENT_PATTERN.sub(r"\1", line)
