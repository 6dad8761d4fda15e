"""A note on each candidate's commit. Notes are derived from the state, and can be written again."""

import os

from git_speculate.config.options import TOKEN_KINDS, Options
from git_speculate.race.result_builder import build_candidate_result
from git_speculate.race.state import Attempt, Race
from git_speculate.repo.objects import REGULAR_FILE_MODE, TREE_MODE, ObjectStore
from git_speculate.util.locks import acquire_lock
from git_speculate.util.text import get_first_line, truncate_line

NOTES_REF = "refs/notes/outpost"


def publish_notes(object_store: ObjectStore, race: Race, options: Options) -> None:
    notes = [
        (attempt.commit, _format_note(race, options, attempt))
        for attempt in race.attempts
        if attempt.commit and attempt.commit != race.baseline
    ]
    if not notes:
        return
    object_store.repo.local_dir.mkdir(exist_ok=True)
    lock_path = object_store.repo.local_dir / "notes.lock"  # nonempty during a write
    with lock_path.open("ab", buffering=0) as lock_file:
        acquire_lock(lock_file.fileno(), lock_path)
        if lock_file.seek(0, os.SEEK_END):  # the last writer crashed
            object_store.remove_stale_ref_locks(NOTES_REF)
        lock_file.write(b"writing")
        try:
            while not _try_publish_notes(object_store, race.id, notes):
                pass  # the user's own `git notes` moved the ref
        finally:
            lock_file.truncate(0)


def _try_publish_notes(store: ObjectStore, race_id: str, notes: list[tuple[str, str]]) -> bool:
    tip = store.read_ref(NOTES_REF)
    old_root = _read_tree_entries(store, tip)
    root = dict(old_root)
    for commit, note in notes:
        # A two-digit fanout, so that a note costs one small tree. Git reads any mix of depths.
        prefix, name = commit[:2], commit[2:]
        subtree = _read_tree_entries(store, root[prefix][1] if prefix in root else None)
        if entry := root.pop(commit, None) or subtree.get(name):
            note = _merge_notes(store.repo.git.read_text("cat-file", "blob", entry[1]), note)
        subtree[name] = REGULAR_FILE_MODE, store.write_blob(f"{note}\n".encode(errors="replace"))
        root[prefix] = TREE_MODE, store.write_tree(subtree)
    if root == old_root:
        return True
    # Without a parent, so that all the notes together add one commit to `git log --all`.
    commit = store.write_commit(store.write_tree(root), [], f"Note the verdicts of race {race_id}")
    if is_swapped := store.compare_and_swap_ref(NOTES_REF, tip, commit, "notes"):
        store.protect_from_prune(commit, tip)
    return is_swapped


def _read_tree_entries(store: ObjectStore, tree: str | None) -> dict[str, tuple[int, str]]:
    records = store.repo.git.read_records("ls-tree", "-z", tree) if tree else []
    entries = (record.split(None, 3) for record in records)
    return {name: (int(mode, 8), oid) for mode, _, oid, name in entries}


def _merge_notes(existing_note: str, note: str) -> str:
    """Add `note` to `existing_note`, which has a paragraph for each attempt with that commit."""
    paragraphs = (*existing_note.split("\n\n"), note)
    # The first three lines identify the race, the key and the attempt.
    return "\n\n".join({tuple(text.split("\n")[:3]): text for text in paragraphs}.values())


def _format_note(race: Race, options: Options, attempt: Attempt) -> str:
    candidate = build_candidate_result(race, attempt)
    tokens = attempt.tokens
    usage = ", ".join(f"{getattr(tokens, kind)} {kind}" for kind in TOKEN_KINDS)
    if not tokens.complete:
        usage += " (incomplete)"
    fields = {
        "Race": race.id,
        "Key": attempt.key,
        "Attempt": attempt.number,
        "Agent": candidate.agent,
        "Verdict": candidate.status,
        "Evidence": candidate.evidence,
        "Reason": candidate.reason and get_first_line(candidate.reason),
        "Validation": candidate.validated_with or options.validate,
        "Score": candidate.score,
        "Usage": usage,
    }
    values = {name: str(value) for name, value in fields.items() if value is not None}
    return "\n".join(f"{name}: {truncate_line(value, 500)}" for name, value in values.items())
