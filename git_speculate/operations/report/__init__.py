"""`report`: a race as one HTML page, or as the Markdown body of a pull request."""

from pathlib import Path

from git_speculate.operations.report.overview import RaceOverview, load_race_overview
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.util.errors import SpeculateError
lazy from git_speculate.operations.report.html_page import render_html_report
lazy from git_speculate.operations.report.markdown import render_markdown_report

_REPORT_FILE_NAMES = frozendict(html="report.html", markdown="report.md")


def render_race_report(repo: Repository, race_name: str | None, format: str) -> str:
    return _render_overview(repo, load_race_overview(repo, race_name), format)


def write_race_report(
    repo: Repository, race_name: str | None, format: str, path: Path | None
) -> Path:
    """Write the report to `path`, by default beside the race's logs, where git ignores it."""
    overview = load_race_overview(repo, race_name)
    text = _render_overview(repo, overview, format)
    try:
        if path is None:
            path = LocalRace(repo, overview.result.id).directory / _REPORT_FILE_NAMES[format]
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}; name another file with -o"
        raise SpeculateError("io", message) from None
    return path.absolute()


def _render_overview(repo: Repository, overview: RaceOverview, format: str) -> str:
    if format == "markdown":
        return render_markdown_report(repo, overview)
    if format == "html":
        return render_html_report(repo, overview)
    raise SpeculateError("usage", f"there is no format {format!r}; use html or markdown")
