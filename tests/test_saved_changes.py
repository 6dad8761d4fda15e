"""An agent's uncommitted changes are saved within size limits; secrets stay out of shared refs."""

import json
import os
from pathlib import Path

import pytest

from git_speculate.repo.changes import find_paths_with_clean_filter
from git_speculate.repo.import_limits import (
    DEFAULT_LIMIT,
    MAX_IMPORTED_FILE_BYTES,
    ImportLimit,
    stage_files_within_limit,
)
from git_speculate.repo.repository import Repository
from support import (
    COMMIT,
    RIGHT,
    SLEEP,
    in_every_mode,
    in_every_mode_host_first,
    mark_full,
    print_quota,
    run_command,
    wait_for_result,
)

UNCOMMITTED_EDIT = "echo hours >draft; rm docs/guide"
EXPECTED_CHANGES = ["D\tdocs/guide", "A\tdraft"]
CREATE_OVERSIZED_FILE = "truncate -s 64G"
API_KEY = "DUMMY-credential-0123456789abcdef"
PASSWORD = "DUMMY-pw1"


def get_diff_lines(project, *keys):
    return project.run_cli("diff", *keys, "--name-status").stdout.splitlines()


@in_every_mode_host_first
def test_uncommitted_changes_of_a_stopped_agent_are_saved_and_shown(project, gate):
    result = project.run_race(
        failed=f"{UNCOMMITTED_EDIT}; {gate.emit_signal('failed')}; exit 1",
        limited=f"{UNCOMMITTED_EDIT}; {gate.emit_signal('limited')}; {print_quota()}",
        cancelled=f"{UNCOMMITTED_EDIT}; {gate.emit_signal('cancelled')}; {SLEEP}",
        right="; ".join([*map(gate.await_signal, ("failed", "limited", "cancelled")), RIGHT]),
    )
    summary = project.run_cli("show").stdout
    project.run_cli("clean")
    project.git("gc", "--prune=now")
    for key in ("failed", "limited", "cancelled"):
        ref = f"refs/outpost/attempts/{result.id}/{key}/1/uncommitted"
        assert project.git("show", f"{ref}:draft") == "hours"
        assert ref in summary
        assert get_diff_lines(project, key) == EXPECTED_CHANGES


@pytest.mark.rootless
@in_every_mode
def test_changes_of_a_crashed_attempt_are_saved_without_setup_outputs(project, gate):
    setup = "--setup=echo 1 >generated; echo 1 >>answer"
    project.crash_race(
        "--id=r", setup, a=f"{UNCOMMITTED_EDIT}; {gate.emit_signal('ready')}; {SLEEP}"
    )
    assert get_diff_lines(project, "a") == EXPECTED_CHANGES
    project.run_cli("recover")
    project.run_cli("open", "a")
    saved = project.run_json("show")["a"].uncommitted
    assert project.git("diff", "--name-status", "HEAD", saved.ref).splitlines() == EXPECTED_CHANGES


@pytest.mark.full
@in_every_mode_host_first
def test_diff_shows_a_running_candidate_and_defaults_to_the_winner(project, gate):
    work = f"{RIGHT}; {COMMIT}; {UNCOMMITTED_EDIT}; mkdir build; touch build/ignored"
    race = project.spawn_race(a=f"{work}; {gate.emit_signal('ready')}; {gate.await_signal('go')}")
    gate.wait("ready")
    assert get_diff_lines(project, "a") == ["M\tanswer", *EXPECTED_CHANGES]
    assert "has no winner" in project.expect_error("diff")
    gate.open("go")
    wait_for_result(race)
    assert get_diff_lines(project) == ["M\tanswer"]


@pytest.mark.parametrize(
    "arguments", [["--tool"], *mark_full(["--tool", "a"], ["a", "--tool", "new"])]
)
def test_diff_runs_a_difftool(project, arguments):
    project.run_race(a=RIGHT)
    project.git("config", "difftool.new.cmd", 'cat "$REMOTE"')
    project.git("config", "difftool.prompt", "false")
    if "new" not in arguments:
        project.git("config", "diff.tool", "new")
    assert project.run_cli("diff", *arguments).stdout == "right\n"


def test_automatic_commit_has_a_subject_and_a_trailer(project):
    brief = "The answer is missing, and " + "it has been for very long, " * 5
    commit = project.run_race(brief, a=f"{RIGHT}; echo more >>docs/guide").winner.commit
    assert project.git("log", "-1", "--format=%s", commit) == "Update answer and docs/guide"
    assert project.git("log", "-1", "--format=%(trailers)", commit) == "Speculate-Agent: a"


@pytest.mark.full
@in_every_mode_host_first
def test_oversized_files_are_retained_in_the_worktree_only(project, gate):
    result = project.run_race(
        rival=f"{UNCOMMITTED_EDIT}; {CREATE_OVERSIZED_FILE} disk.img answer; "
        f"{gate.emit_signal('ready')}; {SLEEP}",
        right=f"{gate.await_signal('ready')}; {RIGHT}; {CREATE_OVERSIZED_FILE} disk.img",
    )
    assert result.winner.unsaved == ["disk.img"]
    assert "disk.img" not in project.list_files(result.winner.commit)
    assert sorted(result["rival"].unsaved) == ["answer", "disk.img"]
    assert get_diff_lines(project, "rival") == EXPECTED_CHANGES

    assert "--force" in project.run_cli("clean").stdout
    assert Path(result.winner.retainedDirectory, "disk.img").exists()
    assert len(project.run_json("clean", "--force").unsaved) == 3
    assert not Path(result.winner.retainedDirectory).exists()


def test_agent_commit_is_rewritten_without_an_oversized_file(project):
    result = project.run_race(
        a=f"{RIGHT}; truncate -s {MAX_IMPORTED_FILE_BYTES + 1} disk.img; {COMMIT}"
    )
    assert "disk.img" not in project.list_files(result.winner.commit)
    assert Path(result.winner.retainedDirectory, "disk.img").exists()
    sizes = project.git("cat-file", "--batch-all-objects", "--batch-check=%(objectsize)")
    assert max(map(int, sizes.split())) < MAX_IMPORTED_FILE_BYTES


def test_file_count_limit_prefers_source_files_to_vendored_files(project, tmp_path):
    project.write({f"vendor/{number}": "" for number in range(5)} | {"src/mine": "mine"})
    git = Repository(project.path).create_hardened_git(project.path, tmp_path / "index")
    paths = [*(f"vendor/{number}" for number in range(5)), "src/mine", "answer"]
    stage_files_within_limit(git, paths, {"answer"}, ImportLimit(max_bytes=1000, max_file_count=2))
    assert git.read_lines("ls-files") == ["answer", "src/mine"]


@pytest.mark.rootless
@in_every_mode
def test_unreadable_files_fail_neither_the_commit_nor_clean(project):
    create_unreadable_files = "mkdir vault; echo 1 >vault/file; chmod 0 vault/file vault"
    result = project.run_race("--id=r", a=f"{RIGHT}; {create_unreadable_files}")
    assert "vault/file" in project.list_files(result.winner.commit)
    worktree = project.at(Path(result.winner.retainedDirectory))
    worktree.write({"mine": "mine"})
    os.chmod(worktree.path / "mine", 0)
    saved = project.run_json("clean").saved[0]
    assert project.git("show", f"{saved.ref}:mine") == "mine"


@in_every_mode_host_first
def test_agent_edit_to_a_file_modified_by_setup_is_committed(project):
    project.commit({"lock": "1\n"})
    result = project.run_race(
        "--select=best",
        "--setup=echo setup >>lock",
        edits=f"{RIGHT}; echo dep >>lock; git commit -qam fix; touch scratch",
        rewrites=f"{RIGHT}; cp lock copy; mv copy lock",
    )
    assert "dep" in project.git("show", f"{result['edits'].commit}:lock")
    assert "scratch" not in project.list_files(result["edits"].commit)
    assert project.git("show", f"{result['rewrites'].commit}:lock") == "1"


def test_filtered_paths_cover_every_commit_and_the_baseline_attributes(project):
    baseline = project.commit({".gitattributes": "secret/** filter=vault\n*.x filter=unset\n"})
    project.commit({"secret/gone": "plain", "a.x": "plain"})
    project.git("rm", "secret/gone")
    commit = project.commit({".gitattributes": "late filter=vault\n", "secret/new": "", "late": ""})
    project.git("config", "filter.vault.clean", "false")
    paths = find_paths_with_clean_filter(Repository(project.path), baseline, commit)
    assert paths == ["late", "secret/gone", "secret/new"]


@pytest.fixture
def project_with_secrets(project, monkeypatch):
    """A project that lends a .env file with a password, with a credential in $API_KEY."""
    project.commit({".gitignore": ".env\n", "example": "DB_HOST=database.example.com\n"})
    env = f"DB_HOST=database.example.com\nDB_PASSWORD={PASSWORD}\n"
    project.write({".env": env, ".worktreeinclude": ".env\n"})
    project.run_cli("trust", status=None)
    monkeypatch.setenv("API_KEY", API_KEY)
    return project


def dump_reachable_objects(project, *prefixes):
    """Return the refs under `prefixes` and the content of every object reachable from them."""
    globs = [f"--glob={prefix}/*" for prefix in prefixes]
    oids = project.git("rev-list", "--objects", "--no-object-names", *globs)
    objects = run_command("git", "cat-file", "--batch", cwd=project.path, input=oids).stdout
    return project.git("for-each-ref", *prefixes) + objects


def assert_secret_only_in_local_refs(project):
    assert "DUMMY" not in dump_reachable_objects(project, "refs/outpost", "refs/notes")
    assert "DUMMY" in dump_reachable_objects(project, "refs/outpost-local")


LEAK_COMMANDS = {
    "a failed commit": f"env >debug; {COMMIT}; exit 1",
    "a subject": f'{RIGHT}; git commit -qam "$API_KEY"; exit 1',
    "an uncommitted file": f"{RIGHT}; {COMMIT}; env >debug",
    "a file's name": 'touch "$API_KEY"; exit 1',
    "a stash": "env >answer; git stash -q",
    "a branch's name": f'git switch -qc "$API_KEY"; {RIGHT}; {COMMIT}; git switch -q -',
    "a tag's message": 'git tag -m "$API_KEY" note',
    "the lent file": "cat .env; rm .gitignore; git add -f .env; git commit -qm env",
    "a lent value": '. ./.env; echo "use $DB_PASSWORD" | tee notes; exit 1',
}
FAST_TIER_LEAKS = {"an uncommitted file", "a branch's name", "a lent value"}


@pytest.mark.parametrize(
    "leak",
    [
        pytest.param(leak, marks=() if leak in FAST_TIER_LEAKS else pytest.mark.full)
        for leak in LEAK_COMMANDS
    ],
)
def test_work_containing_a_secret_is_stored_only_in_local_refs(project_with_secrets, leak):
    project_with_secrets.run_race("--env=API_KEY", a=LEAK_COMMANDS[leak], status=None)
    project_with_secrets.run_cli("clean")
    assert_secret_only_in_local_refs(project_with_secrets)


@pytest.mark.parametrize(
    "env_template",
    [
        "API_TOKEN={}",
        *mark_full(
            '{{"db":{{"user":"app","password":"{}"}},"n":1}}',
            "db: {{user: app, password: {}}}",
            "DSN=Server=db;Password={};Port=1",
            "URL=postgres://app:{}@db/app",
        ),
    ],
)
def test_candidate_that_copies_a_lent_secret_is_rejected_and_stored_in_local_refs(
    project_with_secrets, env_template
):
    project_with_secrets.write({".env": env_template.format("DUMMYabcdefghijklmno") + "\n"})
    result = project_with_secrets.run_race(
        a=f"{RIGHT}; grep -o 'D.MMY[a-z]*' .env | tee settings", status=1
    )
    assert result["a"].reasonCode == "credential"
    assert_secret_only_in_local_refs(project_with_secrets)


def test_work_without_secrets_is_stored_in_shared_refs(project_with_secrets):
    result = project_with_secrets.run_race("--env=API_KEY", a=f"{RIGHT}; cp example other")
    ref = f"refs/outpost/attempts/{result.id}/a/1/commit"
    assert project_with_secrets.git("rev-parse", ref) == result.winner.commit


@pytest.mark.full
def test_credential_rotated_after_a_crash_is_stored_only_in_local_refs(project, gate, monkeypatch):
    monkeypatch.setenv("API_KEY", API_KEY)
    leak = 'env >debug; git add -A; git commit -qm "$API_KEY"; env >more'
    agent = f"test $SPECULATE_ATTEMPT = 1 || exit; {leak}; {gate.emit_signal('ready')}; {SLEEP}"
    project.crash_race("--id=r", "--env=API_KEY", a=agent)
    monkeypatch.setenv("API_KEY", "another-credential-altogether")
    project.run_cli("recover", "--resume", status=1)
    assert_secret_only_in_local_refs(project)


@pytest.mark.parametrize("is_unlocked", [True, *mark_full(False)])
def test_candidate_that_writes_an_encrypted_path_is_rejected(project, is_unlocked):
    project.commit({".gitattributes": "secret/** filter=git-crypt\n"})
    if is_unlocked:
        project.git("config", "filter.git-crypt.clean", "tr a-z n-za-m")
    result = project.run_race(
        "--select=best", a=f"{RIGHT}; mkdir secret; echo 1 >secret/new", b=RIGHT
    )
    assert result["a"].reasonCode == "filtered-path"
    assert "secret/new" in result["a"].reason
    assert result.winner.key == "b"


def test_cancellation_is_checked_between_large_files(project, tmp_path):
    project.write({name: bytes(20 << 20) for name in "abc"})
    git = Repository(project.path).create_hardened_git(project.path, tmp_path / "index")

    def cancel_after_first_file():
        if git.read_lines("ls-files"):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        stage_files_within_limit(git, "abc", set(), DEFAULT_LIMIT, cancel_after_first_file)
    assert git.read_lines("ls-files") == ["a"]


@pytest.mark.parametrize("env", [*mark_full([]), ["API_KEY"]])
def test_recovery_uses_local_refs_only_if_the_agent_had_a_credential(
    project, gate, home, monkeypatch, env
):
    monkeypatch.setenv("API_KEY", API_KEY)
    command = json.dumps(f"{UNCOMMITTED_EDIT}; {gate.emit_signal('ready')}; {SLEEP}")
    config = home / "agents.toml"
    config.write_text(f"[agents.mine]\ncommand = {command}\nenv = {json.dumps(env)}\n")
    project.crash_race("Fix it", f"--config={config}", "--agent=mine")
    project.run_cli("recover")
    project.run_cli("open", "mine")
    ref = project.run_json("show")["mine"].uncommitted.ref
    assert ref.startswith("refs/outpost-local/" if env else "refs/outpost/")
