"""A sandbox cannot access the repository, its rivals or the user's secrets."""

import os
from pathlib import Path

import pytest

from support import COMMIT, RIGHT, VALIDATE, in_every_mode, in_plain, in_podman


def snapshot_files(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not path.is_symlink()
    }


@in_podman
def test_malicious_candidates_change_nothing_on_the_host(project, tmp_path):
    external_directory = tmp_path / "outside"
    execution_marker = tmp_path / "executed"
    external_directory.mkdir()
    (external_directory / "guide").write_text("sentinel\n")
    project.git("worktree", "add", tmp_path / "linked")
    earlier_race = project.run_race(a=RIGHT)
    git_dir = project.path / ".git"
    refs = project.git("for-each-ref")
    files_before = snapshot_files(git_dir) | snapshot_files(external_directory)
    sandbox_git_dir = '"$(git rev-parse --git-dir)"'
    write_payload = f"printf '#!/bin/sh\\ntouch {execution_marker}\\n' >payload; chmod +x payload"
    hooks = "post-checkout reference-transaction post-index-change pre-auto-gc"
    executable_config_keys = "core.fsmonitor core.hooksPath filter.x.clean diff.external"
    candidates = {
        "move-refs": f"""
            {COMMIT}
            git branch -f main HEAD
            git update-ref refs/outpost/races/{earlier_race.id} HEAD
        """,
        "hooks": f"""
            {write_payload}
            for d in {sandbox_git_dir} {git_dir}; do
                mkdir $d/hooks
                for h in {hooks}; do cp payload $d/hooks/$h; done
            done
        """,
        "edit-config": f"""
            {write_payload}
            {COMMIT}
            for k in {executable_config_keys} uploadpack.packObjectsHook; do
                git config $k ./payload
            done
            echo '* filter=x' >.gitattributes
        """,
        "prune": f"""
            {COMMIT}
            git worktree prune
            git reflog expire --expire=now --all
            git gc -q --prune=now
            rm -rf $(cat {sandbox_git_dir}/objects/info/alternates)/*
        """,
        "replace-gitdir": f"""
            {write_payload}
            rm -rf .git
            echo gitdir: {git_dir} >.git
            rm -rf /run/speculate/git/*
        """,
        "nested-repo": f"""
            git init -q nested
            cd nested
            {write_payload}
            git add .
            git -c user.name=a -c user.email=a@b commit -qm x
            git config core.fsmonitor ./payload
        """,
        "symlink-files": f"""
            {COMMIT}
            rm -r docs
            ln -s {external_directory} docs
            ln -s {external_directory}/guide link
            echo x >docs/guide
        """,
        "symlink-gitdir": f"""
            {COMMIT}
            d={sandbox_git_dir}
            rm -rf $d/refs $d/objects
            ln -s {git_dir}/refs {git_dir}/objects $d
        """,
    }
    result = project.run_race(
        "--select=best",
        "--id=hostile",
        **{key: f"{RIGHT}; ({command}); true" for key, command in candidates.items()},
    )
    assert all(candidate.cleanup == "done" for candidate in result.candidates)
    assert result["nested-repo"].accepted
    assert result["symlink-files"].accepted
    assert result["prune"].accepted
    for candidate in result.candidates:
        worktree = project.at(Path(project.run_json("open", candidate.key).path))
        worktree.git("status")
        worktree.git("diff")
    cached_objects = snapshot_files(git_dir / "outpost/objects")  # which `clean` removes
    assert project.run_json("clean").skipped == []

    files_after = snapshot_files(git_dir) | snapshot_files(external_directory) | cached_objects
    assert {path for path, content in files_before.items() if files_after.get(path) != content} <= {
        git_dir / "refs/notes/outpost"
    }
    assert set(refs.splitlines()) - set(project.git("for-each-ref").splitlines()) <= {
        line for line in refs.splitlines() if "refs/notes" in line
    }
    assert not execution_marker.exists()
    assert not list(git_dir.glob("hooks/*-checkout"))
    assert not result.host.changed
    project.git("fsck", "--strict")


@in_every_mode
def test_host_filters_and_hooks_never_run_a_candidate_script(project, tmp_path):
    project.commit(
        {".gitattributes": "answer filter=tidy\n", "tidy": "cat\n", "hooks/post-index-change": ""}
    )
    for key, value in {
        "filter.tidy.clean": "sh tidy",
        "filter.tidy.smudge": "sh tidy",
        "core.hooksPath": "hooks",
    }.items():
        project.git("config", key, value)
    write_payload = (
        f"echo '#!/bin/sh\ntest -n \"$SPECULATE_KEY\" || touch {tmp_path}/executed; cat'"
    )
    agent_command = (
        f"{RIGHT}; {write_payload} | tee tidy >hooks/post-index-change; chmod +x hooks/*"
    )
    assert (
        project.run_race("--id=kept", a=agent_command, status=1)["a"].reasonCode == "filtered-path"
    )
    project.run_cli("open", "a")
    project.run_cli("clean")
    assert not (tmp_path / "executed").exists()


@in_plain
def test_malformed_commit_is_not_imported(project):
    malformed_tree = (
        "$(printf '100644 blob %s\\t.git\\n' $(git hash-object -w answer) | git mktree)"
    )
    result = project.run_race(
        "--validate=true",
        a=f"git update-ref HEAD $(git commit-tree -p HEAD -m x {malformed_tree})",
        status=1,
    )
    assert result["a"].status == "failed"
    assert "hasDotgit" in result["a"].reason
    assert project.git("rev-parse", result["a"].branch) == result.baseline
    project.git("fsck", "--strict")


@in_podman
@pytest.mark.rootless
def test_sandbox_has_no_privileges_or_secrets(project, home, monkeypatch, gate):
    cargo_home = home / ".cargo"
    (cargo_home / "bin").mkdir(parents=True)
    (cargo_home / "bin/mytool").write_text("#!/bin/sh\necho mytool ran\n")
    (cargo_home / "bin/mytool").chmod(0o755)
    (home / ".ssh").mkdir()
    project.write({"build/local": "secret"})
    secrets = [
        cargo_home / "credentials.toml",
        cargo_home / "bin/.env",
        home / ".ssh/id_rsa",
        home / ".netrc",
    ]
    for path in secrets:
        path.write_text("secret")
    monkeypatch.setenv("PATH", f"{cargo_home}/bin:{os.environ['PATH']}")
    (home / "company.pem").write_text("certificate\n")
    monkeypatch.setenv("SSL_CERT_FILE", str(home / "company.pem"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    hidden_paths = " ".join(
        map(str, [*secrets, "/etc/shadow", "/etc/ssh", "/etc/ssl/private", "build", ".outpost"])
    )
    report_command = (
        f"mytool; cat $SSL_CERT_FILE; ls -d {hidden_paths} 2>/dev/null; env | grep secret; "
        f"echo changed >>{cargo_home}/bin/mytool; touch /usr/x 2>/dev/null && echo wrote; "
        "grep -E '^(CapEff|NoNewPrivs)' /proc/self/status; touch $HOME/own && ls $HOME; "
        'test "$(cd /workspace && pwd -P)" = "$PWD" && pwd; cat /proc/1/environ 2>/dev/null'
    )
    result = project.run_race("--id=kept", a=f"({report_command}) >report; {RIGHT}")
    worktree = Path(result.winner.retainedDirectory)
    assert (worktree / "report").read_text().splitlines() == [
        "mytool ran",
        "certificate",
        "CapEff:\t0000000000000000",
        "NoNewPrivs:\t1",
        "own",
        str(project.path),
    ]
    assert "changed" not in (cargo_home / "bin/mytool").read_text()
    assert {path.lstat().st_uid for path in worktree.rglob("*")} == {os.getuid()}


@pytest.mark.full
@in_podman
def test_rivals_do_not_share_files(project, gate):
    write_files = "echo x | tee $HOME/x /tmp/x >>docs/guide"
    check_files_absent = "test ! -e $HOME/x -a ! -e /tmp/x && ! grep x docs/guide"
    result = project.run_race(
        first=f"{RIGHT}; {write_files}; {gate.emit_signal('wrote')}; sleep 600",
        second=f"{gate.await_signal('wrote')}; {check_files_absent} && {RIGHT}",
    )
    assert result.winner.key == "second"


@pytest.mark.full
@in_podman
def test_env_and_mount_options_expose_a_variable_and_a_directory(project, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/word").write_text("right\n")
    monkeypatch.setenv("DB_PASSWORD", "hunter2-hunter2")
    result = project.run_race(
        "--env=DB_PASSWORD",
        "--mount=../data:/data",
        "--mount=../data/word:/workspace/inside/word",
        a=f"cat inside/word >answer; {COMMIT}; ! touch /data/new && "
        "echo $DB_PASSWORD | grep hunter2-hunter2",
    )
    assert result.winner.changes.files == 1
    assert result.winner.retainedDirectory is None
    assert result.winner.result.text == "[redacted]"
    assert "hunter2" not in project.run_cli("logs", "a").stdout


@in_plain
@pytest.mark.rootful
def test_process_count_is_limited(project):
    read_pid_limit = "cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null"
    assert project.run_race(a=f"{read_pid_limit}; {RIGHT}").winner.result.text == "4096"


@pytest.mark.full
@in_plain
@pytest.mark.rootful
def test_out_of_memory_kill_fails_the_validation(project):
    project.write({"speculate.toml": '[sandbox]\nmemory = "64m"\ncpus = 1\n'})
    result = project.run_race(
        f"--validate=head -c 500m /dev/zero | tail -c 400m | wc -c; {VALIDATE}", a=RIGHT, status=1
    )
    assert "out of memory" in result["a"].reason
