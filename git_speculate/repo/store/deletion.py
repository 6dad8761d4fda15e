"""Deletion of a race's refs and notes, and detection of the work that it would lose."""

from collections.abc import Iterator, Mapping

from git_speculate.race.state import BRANCH_PREFIX, Attempt, Race
from git_speculate.repo.changes import ABSENT_MODE, PathChange, write_tree_with_changes
from git_speculate.repo.git import encode_lines
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.notes import NOTES_REF
from git_speculate.repo.store.races import (
    LOCAL_ATTEMPT_REF_PREFIX,
    RACE_REF_PREFIX,
    format_attempt_ref,
    list_race_ref_prefixes,
)

_NOTE_FILE_MODE = "100644"


def list_race_branches(repo: Repository, race: Race) -> dict[str, str]:
    return repo.list_refs(f"refs/heads/{BRANCH_PREFIX}{race.id}/")


def find_unmerged_refs(
    repo: Repository, race: Race, is_merged: bool, saved_trees: Mapping[str, str]
) -> list[str]:
    """Return the refs of `race` whose work the user has neither merged nor rejected.

    Merging a winner rejects its rivals. `saved_trees` has the trees of the refs that `clean` is
    saving, which do not exist in a dry run.
    """
    local_prefix = f"{LOCAL_ATTEMPT_REF_PREFIX}{race.id}/"
    refs = {ref: oid for ref, oid in _list_work_refs(repo, race).items() if oid != race.root_commit}
    refs |= {ref: tree for ref, tree in saved_trees.items() if ref.startswith(local_prefix)}
    if is_merged:
        for attempt in race.attempts:
            for ref in list(_iter_superseded_refs(repo, race, attempt, refs)):
                del refs[ref]
    # Work that a branch or tag of the user's reaches outlives the race.
    user_refs = (f"--exclude={BRANCH_PREFIX}*", "--branches", "--tags", "HEAD")
    # --stdin comes first, so that --not does not apply to it.
    command = ("rev-list", "--objects", "--no-object-names", "--stdin", "--not", *user_refs)
    unreachable = set(repo.git.read_lines(*command, stdin=encode_lines(refs.values())))
    return [ref for ref, oid in refs.items() if oid in unreachable or ref in saved_trees]


def delete_stored_race(object_store: ObjectStore, race: Race) -> None:
    """Delete the notes and refs of `race`. Its state goes last, so a crash is recoverable."""
    repo = object_store.repo
    object_store.remove_stale_ref_locks(*list_race_ref_prefixes(race.id))
    _remove_notes(object_store, race)
    for refs in (_list_work_refs(repo, race), repo.list_refs(RACE_REF_PREFIX + race.id)):
        deletions = encode_lines(f"delete {ref} {oid}" for ref, oid in refs.items())
        repo.git.run("update-ref", "--stdin", stdin=deletions)


def _list_work_refs(repo: Repository, race: Race) -> dict[str, str]:
    """Return the branches and attempt refs of `race`. The slash excludes its state ref."""
    return repo.list_refs(*(f"{prefix}/" for prefix in list_race_ref_prefixes(race.id)))


def _iter_superseded_refs(
    repo: Repository, race: Race, attempt: Attempt, refs: dict[str, str]
) -> Iterator[str]:
    """Yield those of `refs` that belong to `attempt` and are obsolete once `race` is merged."""
    is_winner = attempt is race.latest_attempts[str(race.winner)]
    shared_prefix = format_attempt_ref(race.id, attempt, "")
    local_prefix = format_attempt_ref(race.id, attempt, "", is_local=True)
    for ref, oid in refs.items():
        name = ref.removeprefix(shared_prefix).removeprefix(local_prefix)
        if ref == f"refs/heads/{attempt.branch}" or name == "commit":
            if name == "commit" or oid == (attempt.commit or race.baseline):
                yield ref
        elif name in (ref, "tip") or is_winner:  # `name` is `ref` for another attempt's ref
            continue
        elif not name.startswith("cleaned/") or _has_only_agent_changes(repo, attempt, oid):
            yield ref


def _has_only_agent_changes(repo: Repository, attempt: Attempt, saved_oid: str) -> bool:
    """Return whether `saved_oid` has exactly the files that the agent left, with no user edit."""
    if not attempt.uncommitted:
        return False
    trees = (f"{saved_oid}^{{tree}}", f"{attempt.uncommitted.commit}^{{tree}}")
    oids = repo.git.run("rev-parse", *trees, allowed_statuses=(0, 128)).stdout.split()
    return len(oids) == len(trees) and oids[0] == oids[1]


def _remove_notes(object_store: ObjectStore, race: Race) -> None:
    """Remove the notes of `race`. The new notes commit has no parent, which would retain them."""
    repo = object_store.repo
    commits = {turn.commit for attempt in race.attempts for turn in attempt.turns}
    while tip := object_store.read_ref(NOTES_REF):
        path_changes = {}
        for record in repo.git.read_records("ls-tree", "-r", "-z", tip):
            _, _, oid, path = record.split(None, 3)
            if path.replace("/", "") in commits:
                path_changes[path] = _remove_race_from_note(object_store, oid, race.id)
        if not path_changes:
            return
        tree = write_tree_with_changes(repo, tip, path_changes)
        new_tip = None
        if repo.git.read_records("ls-tree", "-z", tree):
            new_tip = object_store.write_commit(tree, [], "Note the verdicts of races")
        if object_store.compare_and_swap_ref(NOTES_REF, tip, new_tip, "forget"):
            return


def _remove_race_from_note(object_store: ObjectStore, note_oid: str, race_id: str) -> PathChange:
    """Remove the paragraphs of `race_id`. Other races with the same commit share the note."""
    text = object_store.repo.git.run("cat-file", "blob", note_oid).stdout.rstrip(b"\n")
    header = f"Race: {race_id}\n".encode()
    paragraphs = [part for part in text.split(b"\n\n") if not part.startswith(header)]
    if not paragraphs:
        return PathChange(_NOTE_FILE_MODE, ABSENT_MODE, note_oid, note_oid)
    new_oid = object_store.write_blob(b"\n\n".join(paragraphs) + b"\n")
    return PathChange(_NOTE_FILE_MODE, _NOTE_FILE_MODE, note_oid, new_oid)
