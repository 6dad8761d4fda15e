"""Path patterns in .gitignore syntax."""

import re
from collections.abc import Collection, Iterable, Sequence

lazy from pathspec import GitIgnoreSpec


class GlobSet:
    """A parsed list of patterns. The constructor raises ValueError for an invalid one."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = list(patterns)
        if not patterns:
            return  # without importing pathspec
        self._spec = GitIgnoreSpec([])
        for line in patterns:
            if re.search(r"\[:\w+:\]", line):
                raise ValueError(f"{line!r} has a named character class; use a range, as in [0-9]")
            try:
                # A shell completes paths with a leading ./, which git would match with nothing.
                self._spec += GitIgnoreSpec.from_lines([re.sub(r"^(!?)\./", r"\1/", line)])
            except ValueError, re.error:
                hint = "write it as a line of a .gitignore file, such as tests/ or *.snap"
                raise ValueError(f"{line!r} is not a glob; {hint}") from None

    def matches_path(self, path: str) -> bool:
        return bool(self.patterns) and self._spec.match_file(path)

    def filter_paths(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if self.matches_path(path)]


def find_unmatched_globs(patterns: Sequence[str], paths: Collection[str]) -> list[str]:
    """Return the `patterns` that match none of `paths`."""
    globs = [(pattern, GlobSet([pattern.removeprefix("!")])) for pattern in patterns]
    return [pattern for pattern, glob in globs if not any(map(glob.matches_path, paths))]
