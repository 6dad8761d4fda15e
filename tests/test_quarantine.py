"""The import of a sandbox's refs into the user's repository."""

from git_speculate.repo.git import Git
from git_speculate.repo.quarantine import Quarantine
from git_speculate.repo.repository import Repository


def test_side_ref_is_imported_despite_repeated_prunes(project, tmp_path, monkeypatch):
    baseline = project.git("rev-parse", "HEAD")
    clone = tmp_path / "sandbox"
    project.git("clone", "-q", ".", str(clone))
    identity = ("-c", "user.name=agent", "-c", "user.email=agent@example.com")
    project.git("-C", str(clone), *identity, "commit", "-q", "--allow-empty", "-m", "Side work")
    refs = {"heads/side": project.git("-C", str(clone), "rev-parse", "HEAD")}
    remaining_prune_count = 3
    run_git = Git.run

    def run_git_and_prune(git, *arguments, **options):
        nonlocal remaining_prune_count
        process = run_git(git, *arguments, **options)
        if arguments[0] == "unpack-objects" and remaining_prune_count:
            remaining_prune_count -= 1
            project.git("prune", "--expire=now")
        return process

    monkeypatch.setattr(Git, "run", run_git_and_prune)
    quarantine = Quarantine(Repository(project.path), clone / ".git")

    assert quarantine.import_valid_refs(refs, baseline) == refs
    assert remaining_prune_count == 0
    assert project.git("cat-file", "-t", refs["heads/side"]) == "commit"
