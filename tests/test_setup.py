"""`setup`, the cache of bases, and the dependencies that are lent."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support import (
    COMMIT,
    RIGHT,
    VALIDATE,
    WRONG,
    in_every_mode,
    in_every_mode_host_first,
    in_layered,
    in_plain,
    in_podman,
    mark_full,
    run_command,
    wait_for_result,
)


@pytest.fixture
def setup_option(gate):
    install_command = "mkdir build; cp docs/guide build/dep; cp docs/guide $HOME/tool"
    return f"--setup={gate.emit_signal('setup')}; {install_command}"


def list_bases(home):
    return list(home.glob(".cache/git-speculate/bases/*"))


@pytest.mark.rootless
@in_every_mode
def test_setup_runs_once_and_candidates_get_isolated_copies(project, gate, setup_option):
    overwrite_command = "echo modified | tee build/dep >$HOME/tool"
    command = f"grep -q guide build/dep && grep -q guide $HOME/tool && {RIGHT}; {overwrite_command}"
    for _ in range(2):
        result = project.run_race(
            setup_option, "--no-fresh", "--select=best", "-j1", a=command, b=command
        )
        assert all(candidate.accepted for candidate in result.candidates)
    assert gate.count("setup") == 1


@pytest.mark.full
@in_every_mode
def test_setup_outputs_are_excluded_from_the_candidate_commit(project):
    setup_option = "--setup=echo x >generated; echo x >>docs/guide"
    result = project.run_race(
        setup_option, "--select=best", idle="true", unstaged=RIGHT, committed=f"{RIGHT}; {COMMIT}"
    )
    assert result["idle"].reason == "it made no change"
    for key in ("unstaged", "committed"):
        assert project.git("diff", "--name-only", "main", result[key].commit) == "answer"
        assert result[key].accepted
        assert not result[key].retainedDirectory


@in_every_mode_host_first
def test_failed_setup_aborts_the_race_before_any_agent_starts(project, gate):
    error = project.run_race(
        "--id=r", "--setup=echo no such package; exit 7", a=gate.emit_signal("ran"), status=2
    ).error
    assert error.code == "setup"
    assert error.message == "setup exited with status 7\nno such package"
    assert gate.count("ran") == 0
    assert "no such package" in project.run_cli("logs", "setup").stdout
    assert project.run_race("--id=r", "--setup=true", a=RIGHT).status == "winner"


@pytest.mark.full
@in_layered
def test_setup_reruns_when_its_cache_key_changes(project, gate, setup_option, image, home):
    def count_setup_runs(*options):
        initial_count = gate.count("setup")
        result = project.run_race(
            setup_option, "--no-fresh", *options, a=f"cat build/dep tests/* >seen; {RIGHT}"
        )
        expected = project.read("docs/guide") + "".join(
            path.read_text() for path in project.path.glob("tests/*")
        )
        assert project.git("show", f"{result.winner.commit}:seen") + "\n" == expected
        return gate.count("setup") - initial_count

    input_option = "--setup-input=docs/guide"
    assert [count_setup_runs(), count_setup_runs()] == [1, 0]
    project.commit({"tests/test_a": "changed\n"})
    assert [count_setup_runs(), count_setup_runs(input_option)] == [1, 1]
    project.git("mv", "tests/test_a", "tests/test_b")
    project.commit({"tests/test_b": "moved\n"})
    assert count_setup_runs(input_option) == 0
    project.commit({"docs/guide": "version 2\n"})
    assert [
        count_setup_runs(input_option),
        count_setup_runs(input_option, f"--image={image}"),
        count_setup_runs(input_option, f"{setup_option}; true"),
    ] == [1, 1, 1]
    assert (
        "match no tracked file"
        in project.run_race(setup_option, "--setup-input=nonesuch", a=RIGHT, status=2).error.message
    )


@pytest.mark.full
@in_layered
def test_new_head_updates_only_changed_files_in_the_base(project, home):
    project.run_race(a=RIGHT)
    (base,) = list_bases(home)
    original_stat = (base / "tree/docs/guide").stat()
    project.commit({"tests/test_a": "changed\n"})
    assert project.run_race("--validate=grep -q changed tests/test_a", a=RIGHT).status == "winner"
    assert list_bases(home) == [base]
    assert (base / "tree/docs/guide").stat().st_ctime_ns == original_stat.st_ctime_ns


@pytest.mark.full
@in_layered
def test_base_of_a_running_or_interrupted_race_is_immutable(project, gate):
    blocking_command = (
        f"{gate.emit_signal('ready')}; {gate.await_signal('go')}; cp docs/guide seen; {RIGHT}"
    )
    running = project.spawn_race("--id=running", a=blocking_command)
    gate.wait("ready")
    (gate.path / "ready").unlink()
    project.crash_race("--id=interrupted", a=blocking_command)
    project.commit({"docs/guide": "newer\n"})
    project.run_race(a=RIGHT)
    project.run_cli("clean", "--all")
    gate.open("go")
    for result in (
        wait_for_result(running),
        project.run_json("recover", "--resume", "interrupted"),
    ):
        assert project.git("show", f"{result.winner.commit}:seen") == "guide"


@pytest.mark.full
def test_cache_evicts_the_least_recently_used_base(project, home):
    project.write({"speculate.toml": 'cache_limit = "5m"\n'})
    for name in "abac":
        project.run_race(
            "--no-fresh", f"--setup=head -c 2000000 /dev/urandom >$HOME/{name}", a=RIGHT
        )
    assert sorted(path.name for base in list_bases(home) for path in base.glob("home/*")) == [
        "a",
        "c",
    ]


@in_every_mode_host_first
def test_interrupted_setup_is_not_cached(project, gate):
    blocking_command = f"{gate.emit_signal('ready')}; {gate.await_signal('go')}"
    setup_option = f"--setup=echo half >$HOME/state; {blocking_command}; echo whole >$HOME/state"
    project.crash_race(setup_option, a=f"grep -q whole $HOME/state && {RIGHT}")
    gate.open("go")
    assert project.run_json("recover", "--resume").winner.attempt == 1


@pytest.mark.full
@in_every_mode
@pytest.mark.parametrize("venv_location", ["project/.venv", "active"])
def test_editable_install_imports_the_candidate_code(project, tmp_path, monkeypatch, venv_location):
    project.commit(
        {"src/thing.py": "VALUE = 'checkout'\n", ".gitignore": ".venv\nnode_modules\n__pycache__\n"}
    )
    project.write({"node_modules/dep/index.js": "dep\n"})
    venv = tmp_path / venv_location
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "thing.pth").write_text(f"{project.path}/src\n")
    (venv / "bin/check").write_text(
        f"#!{venv}/bin/python\nimport thing\nassert thing.VALUE == 'fixed'\n"
    )
    (venv / "bin/check").chmod(0o755)
    if venv_location == "active":
        monkeypatch.setenv("VIRTUAL_ENV", str(venv))
        monkeypatch.setenv("PATH", f"{venv}/bin:{os.environ['PATH']}")
    check = "check" if venv_location == "active" else ".venv/bin/check"
    overwrite_command = (
        'echo x >node_modules/dep/index.js; echo x >"${VIRTUAL_ENV:-.venv}/modified"'
    )
    result = project.run_race(
        "--select=best",
        f"--validate=test -f node_modules/dep/index.js && {check}",
        right=f"echo \"VALUE = 'fixed'\" >src/thing.py; {overwrite_command}",
        wrong=WRONG,
    )
    assert result.statuses == {"right": "winner", "wrong": "rejected"}
    assert "AssertionError" in result["wrong"].reason
    assert project.read("node_modules/dep/index.js") == "dep\n"
    assert not (venv / "modified").exists()
    assert project.git("diff", "--name-only", "main", result.winner.commit) == "src/thing.py"


@pytest.mark.full
@in_every_mode
def test_virtualenv_created_by_setup_imports_the_candidate_code(project, programs):
    (programs / "python3").symlink_to(Path(sys.executable).resolve())
    project.commit({"src/thing.py": "VALUE = 'baseline'\n"})
    site_packages = "$(echo .venv/lib/*/site-packages)"
    setup_command = (
        f'python3 -m venv --without-pip .venv && echo "$PWD/src" >{site_packages}/thing.pth'
    )
    result = project.run_race(
        f"--setup={setup_command}",
        "--setup-input=docs/guide",
        "--validate=.venv/bin/python -c \"import thing; assert thing.VALUE == 'fixed'\"",
        a="echo \"VALUE = 'fixed'\" >src/thing.py",
    )
    assert result.winner.changes.files == 1


def install_dependencies(project, files):
    """Write `files` into `project` as git-ignored dependencies."""
    project.commit({".gitignore": "node_modules\nvenv\ndata\n.env\n", "package.json": "{}"})
    project.write(files)


@pytest.mark.rootless
@in_every_mode
def test_lent_dependencies_are_writable_and_exclude_secrets(project):
    install_dependencies(
        project,
        {
            "node_modules/dep/index.js": "dep\n",
            "node_modules/dep/.env": "DUMMY",
            "node_modules/.cache/bundle.js": "DUMMY",
        },
    )
    run_command(sys.executable, "-m", "venv", "--without-pip", project.path / "venv")
    activate = project.read("venv/bin/activate") + "export API_KEY=DUMMY\n"
    project.write(
        {
            "venv/bin/activate": activate,
            "venv/pip.conf": "[global]\nindex-url = https://user:DUMMY@example.invalid\n",
            "venv/notes": "DUMMY",
        }
    )
    result = project.run_race(
        "--fresh",
        "--validate=grep dep node_modules/dep/index.js && . venv/bin/activate && python -V",
        a=f"! grep -r 'DUMM[Y]' . && echo x >node_modules/dep/index.js && rm -rf node_modules venv"
        f" && mkdir node_modules .pnpm-store && touch .pnpm-store/blob && {RIGHT}",
    )
    assert project.git("diff", "--name-only", "main", result.winner.commit) == "answer"
    assert project.read("node_modules/dep/index.js") == "dep\n"
    assert project.read("venv/bin/activate") == activate


@pytest.mark.full
@in_layered
@pytest.mark.parametrize("options", [[], ["--setup=echo x >>node_modules/dep/log"]])
def test_lent_dependencies_are_current_in_each_race(project, options):
    file = project.path / "node_modules/dep/lib/deep/index.js"

    def read_in_sandbox():
        return project.run_race(*options, a=f"cat {file}; {RIGHT}").winner.result.text

    install_dependencies(project, {file: "first\n", "node_modules/dep/log": ""})
    assert read_in_sandbox() == "first"
    file.write_text("edited in place\n")
    assert read_in_sandbox() == "edited in place"
    file.unlink()
    file.write_text("replaced\n")
    assert read_in_sandbox() == "replaced"
    assert project.read("node_modules/dep/log") == ""


@pytest.mark.full
@in_podman
def test_deleting_host_dependencies_does_not_affect_a_running_race(project, gate):
    install_dependencies(project, {"node_modules/dep/index.js": "dep\n"})
    race = project.spawn_race(
        "--validate=test -f node_modules/dep/index.js",
        a=f"{gate.emit_signal('ready')}; {gate.await_signal('go')}; {RIGHT}",
    )
    gate.wait("ready")
    shutil.rmtree(project.path / "node_modules")
    gate.open("go")
    assert wait_for_result(race).status == "winner"


@pytest.mark.full
@in_layered
def test_setup_writes_to_a_lent_cache_are_visible_only_to_candidates(project, home):
    registry = home / ".cargo/registry"
    registry.mkdir(parents=True)
    (registry / "old").write_text("old\n")
    (registry / ".env").write_text("DUMMY")
    result = project.run_race(
        "--setup=cd ~/.cargo/registry; cat .env old >new",
        a=f"cat ~/.cargo/registry/* ~/.cargo/registry/.env | xargs; {RIGHT}",
    )
    assert result.winner.result.text == "old old"
    assert sorted(os.listdir(registry)) == [".env", "old"]


@pytest.mark.full
@in_layered
def test_symlink_to_a_sibling_directory_warns_unless_it_is_lent(project, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/index.js").write_text("right\n")
    install_dependencies(project, {"node_modules/other/index.js": "", "data/word": "lent\n"})
    (project.path / "node_modules/lib").symlink_to("../../lib")
    copy_command = (
        "cat node_modules/lib/index.js >answer && echo x >../lib/index.js && grep lent data/word"
    )
    warnings = project.run_cli(*project.build_start_arguments(a=copy_command), status=1).stderr
    assert f"node_modules/lib refers to {tmp_path}/lib" in warnings
    assert f"--lend {tmp_path}/lib" in warnings
    process = project.run_cli(
        *project.build_start_arguments("--lend=../lib", "--lend=data", a=copy_command)
    )
    assert "--lend" not in process.stderr
    assert (tmp_path / "lib/index.js").read_text() == "right\n"
    assert "does not exist" in project.expect_error(
        *project.build_start_arguments("--lend=../no", a=copy_command)
    )
    assert "private files" in project.expect_error(
        *project.build_start_arguments("--lend=~", a=copy_command)
    )


@pytest.mark.full
@in_every_mode
def test_main_worktree_dependencies_resolve_to_the_candidate_code(project, tmp_path, monkeypatch):
    project.commit({"src/thing.py": "VALUE = 'checkout'\n"})
    install_dependencies(project, {"node_modules/dep/index.js": ""})
    venv = project.path / "venv"
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    (tmp_path / "alias").symlink_to(project.path)
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "thing.pth").write_text(f"{tmp_path}/alias/src\n")
    (project.path / "node_modules/own").symlink_to(tmp_path / "alias/src")
    topic = project.at(tmp_path / "topic")
    project.git("worktree", "add", topic.path)
    (topic.path / "node_modules").symlink_to(project.path / "node_modules")
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    monkeypatch.setenv("PATH", f"{venv}/bin:{os.environ['PATH']}")
    result = topic.run_race(
        "--validate=grep fixed node_modules/own/thing.py"
        " && python -Bc \"import thing; assert thing.VALUE == 'fixed'\"",
        a="echo \"VALUE = 'fixed'\" >src/thing.py",
    )
    assert result.status == "winner"


@pytest.mark.full
@in_layered
def test_worktreeinclude_dereferences_symlinks(project, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/env").write_text("one\n")
    install_dependencies(project, {".worktreeinclude": ".env\ndata\n"})
    project.run_cli("trust")
    (project.path / ".env").symlink_to(tmp_path / "shared/env")
    (project.path / "data").symlink_to(tmp_path / "shared")
    result = project.run_race("--validate=grep one .env && grep one data/env", a=RIGHT)
    assert result.status == "winner"


@pytest.mark.full
@in_every_mode
def test_agent_file_in_a_directory_created_by_setup_is_committed(project):
    options = ["--setup=mkdir -p gen; touch gen/auto", "--setup-input=docs/guide"]
    for _ in range(2):
        result = project.run_race(*options, a=f"touch gen/mine; {RIGHT}")
        changed = project.git("diff", "--name-only", "main", result.winner.commit)
        assert changed.split() == ["answer", "gen/mine"]
        project.commit({"gen/tracked": str(result.id)})


@pytest.mark.full
@in_layered
@pytest.mark.parametrize(
    "corrupt_command",
    ["rm tree/tests/test_a", "echo b >tree/tests/test_a", "rm index", "rm -r tree"],
)
def test_modified_cached_base_is_rebuilt(project, home, corrupt_command):
    project.run_race(a=RIGHT)
    (base,) = list_bases(home)
    run_command("sh", "-c", corrupt_command, cwd=base)
    result = project.run_race("--validate=grep -x a tests/test_a", a=f"{RIGHT}; {COMMIT}")
    assert project.git("diff", "--name-only", "main", result.winner.commit) == "answer"


@in_layered
@pytest.mark.parametrize(
    "corrupt_command", ["rm tree/tests/test_a", *mark_full("echo b >tree/tests/test_a")]
)
def test_base_modified_during_a_race_fails_the_candidate(project, home, gate, corrupt_command):
    race = project.spawn_race(
        a=f"{gate.emit_signal('ready')}; {gate.await_signal('go')}; {RIGHT}; {COMMIT}"
    )
    gate.wait("ready")
    (base,) = list_bases(home)
    run_command("sh", "-c", corrupt_command, cwd=base)
    gate.open("go")
    assert "another program changed" in wait_for_result(race, status=1)["a"].reason
    assert project.run_race("--validate=grep -x a tests/test_a", a=RIGHT).status == "winner"


@pytest.mark.full
@in_layered
def test_directory_can_be_lent_to_an_image_sandbox(project, tmp_path, image):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/word").write_text("right\n")
    (tmp_path / "data/.env").write_text("DUMMY")
    copy_command = (
        f"cat {tmp_path}/data/word {tmp_path}/data/.env >answer; echo x >{tmp_path}/data/word"
    )
    assert project.run_race(f"--image={image}", "--lend=../data", a=copy_command).status == "winner"
    assert (tmp_path / "data/word").read_text() == "right\n"


def test_non_editable_install_of_the_project_warns(project):
    origin = json.dumps({"url": project.path.as_uri(), "dir_info": {}})
    record = "venv/lib/python3.11/site-packages/thing-1.dist-info/direct_url.json"
    install_dependencies(project, {"venv/pyvenv.cfg": "", record: origin})
    assert (
        "copy of your own code (thing-1)"
        in project.run_cli(*project.build_start_arguments(a=RIGHT)).stderr
    )


@pytest.mark.full
@in_podman
def test_fresh_sandbox_index_matches_the_worktree(project):
    work = f"{RIGHT}; git mv docs/guide guide; rm -r docs; echo x >docs; ln -s answer link"
    is_clean = 'test -z "$(git status --porcelain)"'
    # Unlike `status`, `diff-index` trusts the stat data in the index.
    validate = f"--validate=git diff-index --quiet HEAD && {is_clean} && test -L link"
    assert project.run_race(validate, a=work).status == "winner"


@pytest.mark.full
@in_layered
@pytest.mark.parametrize(("mebibytes", "is_layered"), [(1, False), (9, True)])
def test_auto_workspace_is_layered_for_large_checkouts(project, mebibytes, is_layered):
    project.commit({"data": b"x" * (mebibytes << 20)})
    is_overlay = 'test "$(stat -f -c %T .)" = overlayfs'
    result = project.run_race("--workspace=auto", a=f"{is_overlay} && touch layered; {RIGHT}")
    assert ("layered" in project.list_files(result.winner.commit)) == is_layered


@pytest.mark.full
@in_every_mode
def test_sandbox_git_detects_a_replacement_with_equal_size_and_mtime(project):
    project.commit({"answer": "wrong\n", "spare": "right\n"})
    work = "git diff-index --quiet HEAD && mv spare answer && git commit -qam move"
    assert project.run_race(a=work).winner.uncommitted is None


@pytest.mark.full
@in_podman
def test_generated_files_in_python_packages_are_lent(project):
    ignored = "_version.py\n*.mo\n*.egg-info\n*.so\n"
    project.commit({"pyproject.toml": "", "src/p/__init__.py": "", ".gitignore": ignored})
    lent = ["src/p/_version.py", "src/p/de.mo", "src/p.egg-info/PKG-INFO"]
    project.write(dict.fromkeys([*lent, "src/p/stale.so"], "x"))
    validate = f"--validate=cat {' '.join(lent)} && test ! -e src/p/stale.so && {VALIDATE}"
    assert project.run_race(validate, a=RIGHT).winner.changes.files == 1


@pytest.mark.full
@in_plain
@pytest.mark.parametrize("options", [[], ["--dirty"]])
def test_unignored_virtualenv_is_lent_and_excluded_from_the_commit(project, options):
    project.write({".venv/pyvenv.cfg": "home = /usr/bin\n", ".venv/lib/tests/test_x.py": ""})
    validate = f"--validate=test -e .venv/lib/tests/test_x.py && {VALIDATE}"
    result = project.run_race(validate, *options, a=f"{RIGHT}; {COMMIT}")
    assert result.baseline == project.git("rev-parse", "HEAD")
    assert result.winner.changes.files == 1
