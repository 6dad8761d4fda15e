"""Races that release 0.2.0 stored, finished and killed. A renamed stored key fails these tests."""

import json
from pathlib import Path

import pytest

from git_speculate.race.serialization import (
    decode_options,
    decode_race,
    encode_options,
    encode_race,
)
from support import ROOT, run_command

FIXTURE = ROOT / "tests/fixtures/release-0.2.0"
EXPECTED_RESULTS = json.loads(Path(f"{FIXTURE}.json").read_text())


@pytest.fixture
def clone(empty_project):
    bundle = f"{FIXTURE}.bundle"
    run_command("git", "clone", "--mirror", bundle, empty_project.path / ".git")
    empty_project.git("config", "core.bare", "false")
    empty_project.git("switch", "--force", "main")
    return empty_project


def test_show_prints_the_result_that_the_release_printed(clone):
    assert [clone.run_json("show", race["id"]) for race in EXPECTED_RESULTS] == EXPECTED_RESULTS


def test_every_stored_key_survives_decoding_and_encoding(clone):
    refs = clone.git("for-each-ref", "--format=%(refname)", "refs/outpost/races").split()
    assert len(refs) == len(EXPECTED_RESULTS)
    for revision in clone.git("rev-list", *refs).split():
        state = clone.git("show", f"{revision}:state.json").encode()
        options = clone.git("show", f"{revision}:options.json").encode()
        assert json.loads(encode_race(decode_race(state))) == json.loads(state)
        reencoded_options = encode_options(decode_options(options))
        assert json.loads(reencoded_options) == json.loads(options)


@pytest.mark.parametrize("race_id", ["killed-in-agent", "killed-in-validation"])
def test_a_killed_race_is_recovered_and_resumed(clone, race_id):
    revision = clone.run_json("show", race_id).revision
    clone.run_cli("recover", race_id, "--coordinator-stopped", "--revision", revision)
    result = clone.run_json("resume", race_id, "--sandbox=none")
    assert (result.winner.key, result.winner.attempt) == ("a", 2)
