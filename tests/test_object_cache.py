"""A sandbox's object view contains exactly the objects reachable from the user's refs."""

import os
import random
import shutil

import pytest

from git_speculate.repo.clone import CloneBuilder, strip_remote_credentials
from git_speculate.repo.repository import Repository
from support import run_command


@pytest.fixture
def build_view(tmp_path):
    """A function that builds a project's object view as a race does, and returns its directory."""

    def build_object_view(project):
        view = tmp_path / "view"
        shutil.rmtree(view, ignore_errors=True)
        repo = Repository(project.path)
        CloneBuilder(repo, repo.get_head_commit()).link_reachable_objects(view)
        return view

    return build_object_view


def list_view_objects(project, view):
    env = os.environ | {"GIT_OBJECT_DIRECTORY": str(view / "objects")}
    arguments = ("cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
    return set(project.git(*arguments, env=env).split())


def list_reachable_objects(project):
    refs = (
        "HEAD",
        "--tags",
        "--exclude=outpost/*",
        "--branches",
        "--exclude=*/outpost/*",
        "--remotes",
    )
    arguments = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any")
    return set(project.git(*arguments, *refs).split())


def get_inodes(directory, pattern="pack/*.pack"):
    return {path.stat().st_ino for path in directory.glob(pattern)}


def generate_random_bytes(seed):
    return random.Random(seed).randbytes(400_000)


def test_view_equals_reachable_objects_after_random_git_operations(project, build_view):
    steps = [
        "echo $N >f$N; git add .; git commit -m $N",
        "echo $N >f$N; git add .; git commit -m $N; git branch b$N",
        "echo $N >f$N; git add .; git commit --amend -m $N",
        "echo $N >secret; git stash -u",
        "echo $N >secret; git add secret; git rm -f secret",
        "git reset --hard HEAD~ || :",
        "git tag -m $N t$N",
        "git tag blob$N $(echo $N | git hash-object -w --stdin)",
        "git tag | head -1 | xargs -r git tag -d",
        "git branch --list 'b*' | head -1 | xargs -r git branch -D",
        "git update-ref refs/remotes/origin/main HEAD",
        "git branch outpost/speculation/r/$N $(git commit-tree -m $N -p @ @^{tree})",
        "git update-ref refs/remotes/o/outpost/speculation/r/a $(git commit-tree -m $N @^{tree})",
        "git gc",
        "git reflog expire --expire=now --all; git gc --prune=now",
    ]
    project.commit({"large": generate_random_bytes(0)})
    shuffled_steps = steps * 4
    random.Random(1).shuffle(shuffled_steps)
    for index, step in enumerate(shuffled_steps):
        run_command("sh", "-ec", f"N={index}; {step}", cwd=project.path)
        assert list_view_objects(project, build_view(project)) == list_reachable_objects(project), (
            index,
            step,
        )


def test_fully_reachable_pack_is_hard_linked_before_and_after_an_amend(project, build_view):
    project.git("tag", "early")
    project.commit({"large": generate_random_bytes(0)})
    project.git("gc")
    (original_inode,) = get_inodes(project.path / ".git/objects")
    project.commit({"oops.key": "DUMMY\n"})
    assert original_inode in get_inodes(build_view(project) / "objects")
    project.git("commit", "--amend", "-m", "Amended")
    assert original_inode in get_inodes(build_view(project) / "objects")


def test_pack_containing_a_stash_is_filtered_once(project, build_view):
    project.commit({"large": generate_random_bytes(0)})
    project.write({".env": "DUMMY\n"})
    project.git("stash", "-u")
    project.git("gc")
    view = build_view(project)
    assert list_view_objects(project, view) == list_reachable_objects(project)
    copied_inodes = get_inodes(view / "objects")
    project.commit({"more": "x\n"})
    assert copied_inodes < get_inodes(build_view(project) / "objects")


def test_large_loose_object_is_hard_linked(project, build_view):
    project.commit({"large": generate_random_bytes(0)})
    linked_inodes = get_inodes(build_view(project) / "objects", "??/*")
    assert len(linked_inodes) == 1
    assert linked_inodes < get_inodes(project.path / ".git/objects", "??/*")


@pytest.mark.full
def test_pack_count_is_bounded(project, build_view):
    for index in range(30):
        project.commit({"count": str(index)})
        view = build_view(project)
    assert len(get_inodes(view / "objects")) < 25
    assert list_view_objects(project, view) == list_reachable_objects(project)


def test_corrupt_cache_is_rebuilt(project, build_view):
    build_view(project)
    cache_directory = project.path / ".git/outpost/objects"
    shutil.rmtree(cache_directory / "pack")
    assert list_view_objects(project, build_view(project)) == list_reachable_objects(project)
    (cache_directory / "state.json").write_text("{")
    assert list_view_objects(project, build_view(project)) == list_reachable_objects(project)


def test_missing_historical_blob_is_tolerated(project, build_view):
    missing_oid = project.git("rev-parse", "HEAD:answer")
    project.commit({"answer": "newer\n"})
    (project.path / ".git/objects" / missing_oid[:2] / missing_oid[2:]).unlink()
    assert list_view_objects(project, build_view(project)) == list_reachable_objects(project)


def test_alternate_object_store_is_filtered(project, build_view, tmp_path):
    project.write({".env": "DUMMY\n"})
    project.git("stash", "-u")
    project.git("clone", "--shared", ".", tmp_path / "clone")
    clone = project.at(tmp_path / "clone")
    assert list_view_objects(clone, build_view(clone)) == list_reachable_objects(clone)


def test_history_fetched_by_unshallow_is_added(project, build_view, tmp_path):
    project.commit({"docs/guide": "second\n"})
    project.git("clone", "--depth=1", project.path.as_uri(), tmp_path / "clone")
    clone = project.at(tmp_path / "clone")
    build_view(clone)
    clone.git("fetch", "--unshallow")
    assert list_view_objects(clone, build_view(clone)) == list_reachable_objects(project)


def test_blobs_fetched_later_by_a_partial_clone_are_added(project, build_view, tmp_path):
    project.commit({"docs/guide": "second\n"})
    project.git("config", "uploadpack.allowFilter", "true")
    project.git("clone", "--filter=blob:none", project.path.as_uri(), tmp_path / "clone")
    clone = project.at(tmp_path / "clone")
    assert list_view_objects(clone, build_view(clone)) < list_reachable_objects(project)
    clone.git("switch", "--detach", "HEAD~")
    assert list_view_objects(clone, build_view(clone)) == list_reachable_objects(project)


def test_only_committed_lfs_objects_are_shared(project, build_view):
    project.git("lfs", "install")
    project.git("lfs", "track", "*.bin")
    project.commit({"kept.bin": "committed\n"})
    project.write({"secret.bin": "DUMMY\n"})
    project.git("add", "secret.bin")
    lfs_paths = build_view(project).glob("lfs/objects/*/*/*")
    assert [path.read_text() for path in lfs_paths] == ["committed\n"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:DUMMY@example.com/a.git", "https://example.com/a.git"),
        ("https://DUMMY@example.com:8443/a.git", "https://example.com:8443/a.git"),
        ("https://me@work:DUM@MY@example.com/a", "https://example.com/a"),
        ("https://me:DUM/MY@example.com/a", "withheld"),
        ("https://example.com/a.git?token=DUMMY", "https://example.com/a.git"),
        ("hg::https://me:DUMMY@example.com/a", "hg::https://example.com/a"),
        ("ssh://git:DUMMY@example.com/a", "ssh://git@example.com/a"),
        ("ext::sshpass -p DUMMY ssh example.com", "withheld"),
        ("git@example.com:a/b.git", "git@example.com:a/b.git"),
        ("../a", "../a"),
    ],
)
def test_credentials_are_stripped_from_remote_urls(url, expected):
    assert strip_remote_credentials(url) == expected
