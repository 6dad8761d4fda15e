"""A corrupt sandbox repository fails only its attempt, and the user's repository stays intact."""

import pytest

from support import COMMIT, RIGHT, SLEEP, in_modes

OBJECTS_GLOB = ".git/objects/??"
CORRUPTION_COMMANDS = {
    "blob": "echo x | git hash-object -w --stdin >id; mv id .git/HEAD",
    "tree": "git write-tree >id; mv id .git/HEAD",
    "tag": "git tag -m note note; git rev-parse note >id; mv id .git/HEAD",
    "missing": f"echo {'1' * 40} >.git/HEAD",
    "pipe": "rm .git/HEAD; mkfifo .git/HEAD answer.pipe",
    "no-objects": f"{COMMIT}; rm -rf {OBJECTS_GLOB}",
    "no-blob": f"{COMMIT}; rm -f .git/objects/$(git rev-parse HEAD:draft | sed 's,..,&/,')",
    "garbage": (
        f"{COMMIT}; chmod -R u+w .git/objects; for f in {OBJECTS_GLOB}/*; do echo x >$f; done"
    ),
    "bad-commit": (
        "printf 'tree %s\\nparent %s\\n\\nx' $(git write-tree) $(git rev-parse HEAD) "
        "| git hash-object -t commit -w --literally --stdin >id; mv id .git/HEAD"
    ),
    "no-git": "rm -rf .git/*",
    "no-files": "rm -rf ./* .gitignore",
    "invalid-names": "mkdir git~1; touch git~1/x; ln -s answer .gitmodules",
    "special-names": "touch \"$(printf 'a\\377\\nb')\" ./-f; git init -q nested",
    "too-deep": "name=$(printf %0200d 0); for n in $(seq 30); do mkdir $name && cd -P $name; done",
}


def build_corrupting_candidates(gate, final_command):
    """Return a candidate for each corruption, and a command that waits until all are applied."""
    candidates = {
        key: f"echo {key} >draft; ({command}); {gate.emit_signal(key)}; {final_command}"
        for key, command in CORRUPTION_COMMANDS.items()
    }
    return candidates, "; ".join(map(gate.await_signal, CORRUPTION_COMMANDS))


def assert_repository_intact(project):
    project.git("fsck", "--strict")
    project.run_cli("clean", "--forget", "--force")
    assert project.git("for-each-ref", "--format=%(refname)") == "refs/heads/main"
    assert len(project.git("worktree", "list").splitlines()) == 1
    project.git("gc", "--prune=now")


@in_modes("none", full=["layered"])
def test_valid_candidate_wins_when_rivals_corrupt_their_repositories(project, gate):
    candidates, await_corruption = build_corrupting_candidates(gate, "true")
    result = project.run_race(
        "--select=best", "--concurrency=20", **candidates, right=f"{await_corruption}; {RIGHT}"
    )
    assert result.winner.key == "right"
    assert_repository_intact(project)


@pytest.mark.full
def test_recovery_saves_files_from_corrupt_repositories(project, gate):
    candidates, await_corruption = build_corrupting_candidates(gate, SLEEP)
    last_command = f"{await_corruption}; {gate.emit_signal('ready')}; {SLEEP}"
    project.crash_race("--id=r", "--concurrency=20", **candidates, last=last_command)
    project.run_cli("recover")
    project.run_cli("open", "last")
    result = project.run_json("show")
    unsaved_keys = [key for key in CORRUPTION_COMMANDS if not result[key].uncommitted]
    assert unsaved_keys == []
    assert_repository_intact(project)
