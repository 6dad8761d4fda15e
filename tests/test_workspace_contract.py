"""The contract that every workspace implementation must satisfy, directly and in a race."""

from pathlib import Path

import pytest

from copying_provider import CopyingProvider
from git_speculate import CandidateSpec, speculate
from git_speculate.execution.events import Events
from git_speculate.execution.setup import open_trial
from git_speculate.operations.plan_builder import build_plan_from_arguments
from git_speculate.repo.import_limits import MAX_IMPORTED_FILE_BYTES
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.workspaces.protocol import WorkspaceRole
from support import COMMIT, RIGHT, VALIDATE, WRONG, in_modes

pytestmark = in_modes("layered", "none", full=["plain", "copying"])

EDIT_FILES = (
    "rm -r docs && mkdir docs && echo new >docs/new; rm -r tests; echo file >tests; "
    "chmod +x answer; ln -s answer link"
)
EDITED_PATHS = [".gitignore", "answer", "docs/new", "link", "tests"]


@pytest.fixture
def settings(project, home):
    if project.mode != "copying":
        return {"validate": VALIDATE, "sandbox": project.sandbox}
    config = home / "offline.toml"
    config.write_text('[sandbox]\nnetwork = "none"\n')
    return {"validate": VALIDATE, "sandbox": CopyingProvider(), "config": config}


@pytest.fixture
def baseline(project):
    return project.git("rev-parse", "HEAD")


@pytest.fixture
def workspace(project, settings, baseline):
    repo = Repository(project.path)
    config = settings.pop("config", None)
    plan = build_plan_from_arguments(repo.root, settings, config)
    with (
        Events(None) as events,
        open_trial(ObjectStore(repo), plan, events, "r", baseline) as context,
        context.workspaces.open_temporary_workspace(
            WorkspaceRole("agent", "a", 1), baseline
        ) as workspace,
    ):
        yield workspace


def run_shell(workspace, command):
    output = bytearray()
    status = workspace.run(
        command, stdin="", env={}, on_output=lambda _, data: output.extend(data), stop=lambda: False
    )
    assert status == 0, output
    return output.decode().strip()


def test_workspace_starts_clean_at_the_baseline(workspace, baseline):
    assert run_shell(workspace, "git rev-parse HEAD; git status --porcelain") == baseline
    assert workspace.import_head(baseline) is None
    assert not any(workspace.write_tree(baseline))


def test_workspace_files_are_written_as_a_tree(workspace, project, baseline):
    create_large_file = f"truncate -s {MAX_IMPORTED_FILE_BYTES + 1} large"
    run_shell(workspace, f"{EDIT_FILES}; mkdir build; touch build/ignored; {create_large_file}")
    contents = workspace.write_tree(baseline)
    assert project.list_files(contents.tree) == EDITED_PATHS
    assert project.git("ls-tree", contents.tree, "answer").startswith("100755")
    assert contents.ignored_paths == ["build/ignored"]
    assert contents.unsaved_paths == ["large"]
    assert project.git("status", "--porcelain") == ""


def test_workspace_commits_are_imported(workspace, project, baseline):
    run_shell(workspace, f"{EDIT_FILES}; {COMMIT}")
    head = workspace.import_head(baseline)
    assert project.list_files(head) == EDITED_PATHS
    assert workspace.write_tree(head).tree is None
    run_shell(workspace, "echo x | git hash-object -w --stdin >id; mv id .git/HEAD")
    assert workspace.import_head(head) is None


def test_workspace_checks_out_a_commit_created_after_it(workspace, project, baseline):
    run_shell(workspace, f"{EDIT_FILES}; mkdir build; echo kept >build/ignored")
    edited_tree = workspace.write_tree(baseline).tree
    new_commit = project.commit({"answer": "later\n"})
    workspace.checkout_commit(new_commit)
    assert run_shell(workspace, "git rev-parse HEAD; git status --porcelain") == new_commit
    assert run_shell(workspace, "cat answer docs/guide build/ignored").split() == [
        "later",
        "guide",
        "kept",
    ]
    assert workspace.import_head(new_commit) is None
    workspace.checkout_commit(new_commit, tree_ish=edited_tree)
    assert workspace.write_tree(new_commit).tree == edited_tree


def test_workspace_detects_tracked_files_changed_by_a_command(workspace, project):
    commit = project.commit({"added": "1\n", "rewritten": "1\n"})
    workspace.checkout_commit(commit)
    workspace.snapshot_tracked_files()
    run_shell(workspace, "touch answer untracked; echo 1 >rewritten")
    assert workspace.list_changes_since_snapshot(commit) == []
    run_shell(workspace, "echo 2 >added; rm -r docs; echo b >tests/test_a")
    assert workspace.list_changes_since_snapshot(commit) == ["added", "docs/guide", "tests/test_a"]


@pytest.fixture
def race(project, settings):
    def run_race(command, **overrides):
        candidates = [CandidateSpec("a", command=command)]
        return speculate("Fix it", repo=project.path, candidates=candidates, **settings | overrides)

    return run_race


@pytest.mark.parametrize("fresh", [True, False])
def test_race_with_a_repair_validates_only_the_commit(race, project, fresh):
    first_turn = f"{WRONG}; {COMMIT}; {RIGHT}; echo scratch >scratch"
    repair_turn = "git commit -qam repair"
    agent = f"if test -e scratch; then {repair_turn}; else {first_turn}; fi"
    winner = race(agent, validate=f"{VALIDATE} && test ! -e scratch", fresh=fresh, repairs=1).winner
    assert winner.repairs == 1
    assert "scratch" not in project.list_files(winner.commit)
    worktree = project.at(Path(winner.retained_directory))
    assert worktree.git("status", "--porcelain") == "?? scratch"


@pytest.mark.full
@pytest.mark.parametrize("fresh", [True, False])
def test_formatter_commit_preserves_uncommitted_agent_edits(race, project, fresh):
    formatter = f"{VALIDATE} && echo formatted >docs/guide && (git commit -qam format || true)"
    agent = f"{RIGHT}; {COMMIT}; echo unfinished >docs/guide"
    winner = race(agent, validate=formatter, fresh=fresh).winner
    assert project.git("show", f"{winner.commit}:docs/guide") == "formatted"
    assert Path(winner.retained_directory, "docs/guide").read_text() == "unfinished\n"


def test_setup_outputs_are_available_and_excluded_from_the_diff(race, project):
    setup = "echo right >generated; echo setup >>docs/guide; echo 1 >$HOME/installed"
    validate = f"{VALIDATE} && test -e generated && test -e $HOME/installed"
    agent = "cp generated answer"
    winner = race(agent, setup=setup, setup_inputs=["tests/"], validate=validate).winner
    assert project.git("diff", "--name-only", "HEAD", winner.commit) == "answer"
    assert winner.retained_directory is None


def test_submodules_are_populated_and_cannot_be_edited(race, project, tmp_path):
    library = project.at(tmp_path / "library").init()
    library.commit({"answer": "right\n"})
    project.git("submodule", "add", library.path, "library")
    project.git("commit", "-m", "Add a library")
    assert race("cp library/answer answer").status == "winner"
    assert race(f"{RIGHT}; echo 1 >library/answer").candidates[0].reason_code == "submodule"
