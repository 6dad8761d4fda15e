"""Racing, crash recovery and merging across repository layouts and git configurations."""

import re
import sys
from pathlib import Path

import pytest

from support import (
    COMMIT,
    RIGHT,
    SLEEP,
    WRONG,
    in_every_mode,
    in_every_mode_host_first,
    in_layered,
    in_plain,
    in_podman,
    mark_full,
    require_tool,
    run_on_first_attempt,
    wait_for_result,
)

READ_EVERY_OBJECT = "cat-file --batch-all-objects --batch"


def join_commands(*commands):
    return " && ".join(commands)


def run_crash_recover_merge(project, check="true", edit="true"):
    """Crash a race, resume it and merge the winner. Return the result.

    The shell command `check` must succeed in the sandbox. `edit` is part of the winner's change.
    """
    blocking_command = (
        f"echo 1 >first; {COMMIT}; echo draft >draft; {project.gate.emit_signal('ready')}; {SLEEP}"
    )
    project.run_cli("hook", "install")
    assert_clean = 'test -z "$(git status --porcelain)"'
    project.crash_race(
        a=f"{run_on_first_attempt(blocking_command)}; "
        f"{assert_clean} && git log -1 && {check} && {RIGHT} && {edit}"
    )
    result = project.run_json("recover", "--resume")
    (first_attempt,) = result.previousAttempts
    worktree = project.at(Path(project.run_json("open", "a/1").path))
    assert (
        worktree.git("status", "--porcelain", "--branch") == f"## {first_attempt.branch}\n?? draft"
    )
    assert project.git("show", f"{first_attempt.branch}:first") == "1"
    assert (
        "never passed"
        in project.run_cli("check", f"--branch={first_attempt.branch}", status=3).stdout
    )
    project.git("merge", first_attempt.branch, status=128)
    project.git("merge", result.winner.branch)
    assert project.git("show", "HEAD:answer") == "right"
    assert project.git("status", "--porcelain") == ""
    assert "Verdict: winner" in project.git("log", "-1", "--notes=outpost")
    assert project.run_json("clean", "--branches").skipped == []
    project.git("fsck")
    return result


@pytest.fixture
def superproject(project, tmp_path):
    """A project with two nested submodules whose remotes do not exist."""
    inner = project.at(tmp_path / "inner").init()
    outer = project.at(tmp_path / "outer").init()
    outer.git("submodule", "add", inner.path, "inner")
    outer.commit({})
    project.git("submodule", "add", outer.path, "vendor/outer")
    project.commit({})
    project.git("submodule", "update", "--init", "--recursive")
    for origin in (inner, outer):
        origin.path.rename(origin.path.with_suffix(".gone"))
    return project


@pytest.mark.full
@in_podman
def test_recovery_and_merge_with_nested_submodules(superproject):
    result = run_crash_recover_merge(
        superproject, check="grep -q guide vendor/outer/inner/docs/guide", edit=COMMIT
    )
    assert result.winner.changes.files == 1


@pytest.mark.full
@in_every_mode
def test_sandbox_submodules_are_repositories_without_stashes(superproject):
    outer = superproject.at(superproject.path / "vendor/outer")
    outer.git("tag", "v1")
    outer.write({".env": "DUMMY\n"})
    outer.git("stash", "-u")
    script = join_commands(
        "git submodule update --init --recursive",
        "git submodule foreach --recursive git diff --exit-code HEAD",
        'test "$(git submodule status --recursive | grep -c "^ ")" = 2',
        'test "$(git -C vendor/outer describe --tags --dirty)" = v1',
        "git -C vendor/outer/inner log -1",
        f"! git -C vendor/outer {READ_EVERY_OBJECT} | grep -a DUMM[Y]",
    )
    result = superproject.run_race(
        f"--setup={script}", f"--validate={script}", a=f"{script} && {RIGHT} && {COMMIT}"
    )
    assert result.winner.changes.files == 1
    assert result.winner.retainedDirectory is None


@pytest.mark.full
@in_podman
def test_edit_inside_a_submodule_is_rejected(superproject):
    result = superproject.run_race(
        "--validate=true", a=f"{WRONG}; echo x >vendor/outer/answer", status=1
    )
    assert "vendor/outer/answer inside a submodule" in result["a"].reason


@pytest.mark.full
@in_layered
def test_recovery_and_merge_from_inside_a_submodule(superproject):
    submodule = superproject.at(superproject.path / "vendor/outer")
    run_crash_recover_merge(submodule, check="grep -q guide inner/docs/guide")


@pytest.mark.full
@in_podman
@pytest.mark.parametrize("commit", ["true", COMMIT], ids=["automatic commit", "agent commit"])
def test_recovery_and_merge_with_lfs(project, commit):
    project.git("lfs", "install")
    project.git("lfs", "track", "*.bin")
    project.commit({"old.bin": "old content\n"})
    run_crash_recover_merge(
        project,
        check="grep -q 'old content' old.bin",
        edit=f"echo new content >new.bin && {commit}",
    )
    assert project.read("new.bin") == "new content\n"
    assert project.git("show", "HEAD:new.bin").startswith("version https://git-lfs")


@pytest.mark.full
@in_layered
@pytest.mark.parametrize("option", ["--depth=1", "--filter=blob:none", "--shared"])
def test_recovery_and_merge_in_shallow_partial_and_shared_clones(project, tmp_path, option):
    project.commit({"docs/guide": "second\n"})
    project.git("config", "uploadpack.allowFilter", "true")
    origin = project.path if option == "--shared" else project.path.as_uri()
    project.git("clone", option, origin, tmp_path / "clone")
    run_crash_recover_merge(project.at(tmp_path / "clone"), check="git log --oneline", edit=COMMIT)


@pytest.mark.full
@in_podman
def test_recovery_and_merge_in_a_sparse_partial_clone(project, tmp_path):
    project.git("config", "uploadpack.allowFilter", "true")
    project.git(
        "clone", "--filter=blob:none", "--sparse", project.path.as_uri(), tmp_path / "clone"
    )
    clone = project.at(tmp_path / "clone")
    clone.git("sparse-checkout", "set", "--sparse-index", "tests")
    run_crash_recover_merge(clone, check="grep -q guide docs/guide", edit="echo x >docs/guide")
    assert not (clone.path / "docs").exists()
    assert clone.git("show", "HEAD:docs/guide") == "x"


@pytest.mark.full
@in_podman
def test_recovery_and_merge_with_sha256(empty_project):
    result = run_crash_recover_merge(empty_project.init("--object-format=sha256"), edit=COMMIT)
    assert len(result.winner.commit) == 64


@pytest.mark.full
@in_podman
def test_recovery_and_merge_with_reftable(empty_project, newest_git):
    run_crash_recover_merge(empty_project.init("--ref-format=reftable"), edit=COMMIT)


@pytest.mark.full
@in_podman
def test_autocrlf_normalizes_line_endings_in_commits(project):
    project.git("config", "core.autocrlf", "true")
    result = project.run_race(
        "--select=best",
        "--validate=grep -q right answer",
        unstaged="test $(wc -c <docs/guide) = 7 && printf 'right\\r\\n' >answer",
        committed=f"printf 'right\\r\\n' >answer; {COMMIT}",
    )
    for candidate in result.candidates:
        assert project.git("cat-file", "-s", f"{candidate.commit}:answer") == "6"
        assert candidate.accepted
        assert not candidate.retainedDirectory
    blocking_command = run_on_first_attempt(f"{project.gate.emit_signal('ready')}; {SLEEP}")
    project.crash_race("--validate=grep -q right answer", a=f"{blocking_command}; {RIGHT}")
    project.git("merge", project.run_json("recover", "--resume").winner.branch)
    assert (project.path / "answer").read_bytes() == b"right\r\n"


@pytest.mark.full
@in_layered
def test_recovery_and_merge_from_a_subdirectory_of_a_linked_worktree(project, tmp_path):
    project.git("worktree", "add", tmp_path / "linked")
    project.at(tmp_path / "linked").commit({"only-here": "x\n"})
    run_crash_recover_merge(project.at(tmp_path / "linked/docs"), check="test -f only-here")
    assert project.read("answer") == "none\n"


@pytest.mark.full
@in_plain
def test_recovery_and_merge_from_a_detached_head(project):
    project.git("switch", "--detach")
    project.crash_race(
        a=run_on_first_attempt(f"{project.gate.emit_signal('ready')}; {SLEEP}") + f"; {RIGHT}"
    )
    result = project.run_json("recover", "--resume")
    assert result.host.before.branch is None
    assert "detached" in result.integration.reason
    project.git("switch", "main")
    project.git(*project.run_json("check").mergeCommand.split()[1:])
    assert project.read("answer") == "right\n"


@pytest.mark.full
@pytest.mark.parametrize(
    ("mode", "name"),
    [("auto", "a b:c,d é'\"$x"), ("layered", "a b é'$x"), ("none", "a b:c,d é'\"$x")],
)
def test_recovery_and_merge_with_special_characters_in_paths(empty_project, tmp_path, name):
    project = empty_project.at(tmp_path / name).init()
    project.commit({"caf\udce9 -:,\n*": "odd\n"})
    run_crash_recover_merge(
        project, check="grep -q odd caf*", edit="echo x >>\"$(echo caf*)\" && echo y >'ü, :*'"
    )
    assert project.read("caf\udce9 -:,\n*") == "odd\nx\n"
    assert project.read("ü, :*") == "y\n"


@pytest.mark.full
@in_plain
def test_commits_use_the_user_identity_or_a_fallback(project, home):
    def collect_commit_authors():
        result = project.run_race("--select=best", unstaged=RIGHT, committed=f"{RIGHT}; {COMMIT}")
        return {
            project.git("log", "-1", "--format=%an <%ae>", candidate.commit)
            for candidate in result.candidates
        }

    (home / "work").write_text("[user]\nname = At Work\nemail = work@example.com\n")
    (home / ".gitconfig").write_text(f'[includeIf "gitdir:{project.path}/"]\npath = work\n')
    assert collect_commit_authors() == {"At Work <work@example.com>"}
    (home / ".gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    assert collect_commit_authors() == {"git-speculate <git-speculate@localhost>"}


@in_podman
def test_worktreeinclude_lends_ignored_files(project):
    project.commit({".gitignore": ".env\n*.key\n", ".worktreeinclude": "\ufeff.env\r\n"})
    project.write({".env": "A=1\n", "other.key": "x"})
    project.run_cli("trust")
    assert_only_env_lent = "grep -q A=1 .env && test ! -e other.key"
    arguments = project.build_start_arguments(
        "--select=best",
        unignores=f"{assert_only_env_lent} && {RIGHT} && rm .gitignore && {COMMIT}",
        forces=f"{RIGHT}; git add -f .env; {COMMIT}",
    )
    assert "copying in from .worktreeinclude: .env" in project.run_cli(*arguments).stderr
    result = project.run_json("show")
    assert result.winner.key == "unignores"
    assert ".env" not in project.list_files(result.winner.commit)
    assert "it committed .env" in result["forces"].reason


def test_start_rejects_missing_empty_and_bare_repositories(empty_project):
    empty_project.path.mkdir()
    start_arguments = empty_project.build_start_arguments(a=RIGHT)
    assert "git init" in empty_project.expect_error(*start_arguments)
    empty_project.git("init")
    assert "no commit to start from" in empty_project.expect_error(*start_arguments)
    empty_project.git("init", "--bare", "bare")
    assert "is bare" in empty_project.at(empty_project.path / "bare").expect_error(*start_arguments)


@in_every_mode_host_first
def test_sandbox_repository_is_a_regular_clone_without_credentials(project, tmp_path):
    project.git("tag", "-m", "Release", "v1")
    project.git("clone", ".", tmp_path / "clone")
    clone = project.at(tmp_path / "clone")
    clone.commit({"ahead": "x\n"})
    clone.git("remote", "set-url", "origin", "https://me:DUMMY@git.invalid/a.git")
    clone.git("config", 'branch.a"é.remote', "https://DUMMY@git.invalid/a.git")
    clone.git("config", "http.extraHeader", "Authorization: DUMMY")
    script = join_commands(
        "test -d .git",
        'test "$(git rev-parse --git-dir)" = .git',
        'test "$(git -C docs rev-parse --show-toplevel)" = "$(pwd -P)"',
        "echo true >.git/hooks/pre-push",
        "git describe | grep ^v1-",
        "git diff --name-only origin/main | grep -x ahead",
        'test "$(git rev-parse --abbrev-ref origin/HEAD @{upstream} | uniq)" = origin/main',
        'test "$(git remote get-url origin)" = https://git.invalid/a.git',
        "! grep DUMM[Y] .git/config",
        "git fsck",
    )
    result = clone.run_race(f"--setup={script}", f"--validate={script}", a=f"{script} && {RIGHT}")
    assert result.winner.changes.files == 1
    assert not (clone.path / ".git/hooks/pre-push").exists()


def test_agent_cannot_push_to_the_remote(project, tmp_path):
    project.git("clone", ".", tmp_path / "clone")
    project.at(tmp_path / "clone").run_race(
        a=f"{RIGHT}; {COMMIT}; git push origin HEAD:pushed || :"
    )
    assert project.git("branch", "--list", "pushed") == ""


@pytest.mark.full
def test_hook_managers_install_in_a_sandbox(project):
    husky = require_tool("node/node_modules/.bin/husky")
    script = join_commands(
        f"{sys.executable} -m pre_commit install",
        "test -x .git/hooks/pre-commit",
        str(husky),
        "git config core.hooksPath",
    )
    project.run_race(f"--setup={script}", a=RIGHT)
    project.git("config", "core.hooksPath", status=1)


@pytest.mark.full
@in_podman
def test_sandbox_cannot_read_unreachable_objects(project):
    project.commit({"amended": "DUMMY amended\n"})
    project.git("rm", "amended")
    project.git("commit", "--amend", "--allow-empty", "-m", "Amended")
    project.write({"build/.env": "DUMMY stashed\n"})
    project.git("stash", "--all")
    project.write({"key": "DUMMY staged\n"})
    project.git("add", "key")
    project.git("rm", "--force", "key")
    project.run_race(a=f"{RIGHT}; echo DUMM''Y of a rival >solution")
    project.git("gc")
    script = join_commands(
        f"git {READ_EVERY_OBJECT} | grep -a guide", f"! git {READ_EVERY_OBJECT} | grep -a DUMM[Y]"
    )
    assert project.run_race(f"--validate={script}", a=f"{script} && {RIGHT}").status == "winner"


@pytest.mark.full
@in_podman
def test_host_git_works_in_the_worktree_of_a_running_candidate(project):
    blocking_command = (
        f"{RIGHT}; {project.gate.emit_signal('ready')}; {project.gate.await_signal('go')}"
    )
    race = project.spawn_race("--id=r", a=blocking_command)
    project.gate.wait("ready")
    listing = project.git("worktree", "list", "--porcelain")
    worktree = project.at(Path(re.findall(r"^worktree (.+)", listing, re.MULTILINE)[-1]))
    assert worktree.git("branch", "--show-current") == "outpost/speculation/r/a"
    assert worktree.git("rev-parse", "--show-toplevel") == str(worktree.path)
    project.gate.open("go")
    assert wait_for_result(race).status == "winner"


def test_internal_git_commands_run_no_user_hooks(project, newest_git, tmp_path):
    hook_log = tmp_path / "ran"
    project.write({".git/hooks/post-index-change": f"#!/bin/sh\necho file >>{hook_log}\n"})
    (project.path / ".git/hooks/post-index-change").chmod(0o755)
    project.git("config", "hook.a=b.command", f"echo config >>{hook_log}; :")
    for event in ("post-index-change", "reference-transaction", "post-checkout"):
        project.git("config", "--add", "hook.a=b.event", event)
    project.run_race("--select=best", a=RIGHT, b=f"{WRONG}; {COMMIT}; echo draft >draft")
    project.run_cli("open", "a")
    project.run_cli("check", "--validate")
    project.run_cli("clean", "--branches", "--force")
    assert not hook_log.exists()
    project.commit({"other": "x\n"})
    assert set(hook_log.read_text().split()) == {"file", "config"}


@pytest.mark.parametrize(
    "corrupt_command",
    [
        *mark_full(
            "echo x | git hash-object -w --stdin >$G/ID; mv $G/ID $G/HEAD",
            "git rev-parse HEAD^{tree} >$G/ID; mv $G/ID $G/HEAD",
            "git tag -m x t; git rev-parse t >$G/ID; mv $G/ID $G/HEAD",
            f"echo {'1' * 40} >$G/HEAD",
        ),
        f"{COMMIT}; for f in $G/objects/??/*; do rm -f $f; echo junk >$f; done",
        *mark_full(
            "echo x | git hash-object -w --stdin | tee $G/refs/heads/blob >$G/refs/blob",
            f"echo {'1' * 40} >$G/refs/heads/missing",
        ),
    ],
    ids=["blob", "tree", "tag", "missing", "corrupt", "refs to a blob", "dangling branch"],
)
def test_files_are_committed_when_agent_refs_are_corrupt(project, corrupt_command):
    result = project.run_race(a=f"{RIGHT}; G=$(git rev-parse --git-dir); {corrupt_command}")
    assert project.git("show", f"{result.winner.branch}:answer") == "right"
    assert result.winner.reason is None
    project.git("fsck")
