"""Detection of secrets in variables, and redaction of log records and tracebacks."""

import logging

import pytest

from git_speculate.util.logs import get_logger
from git_speculate.util.redaction import (
    Secrets,
    find_variable_secrets,
    process_secrets,
    redact_diagnostic,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("git fetch https://me:hunter2@host/x", "git fetch https://[redacted]@host/x"),
        ("https://ghp_abc@host", "https://[redacted]@host"),
        ("NPM_TOKEN=abc npm test", "NPM_TOKEN=[redacted] npm test"),
        ("api_key='abc' make", "api_key=[redacted]' make"),
        ("deploy --password abc --fast", "deploy --password [redacted] --fast"),
        ("https://host/x?token=abc&page=2", "https://host/x?token=[redacted]&page=2"),
        ("Authorization: Bearer abcdefghijklmnop", "Authorization: Bearer [redacted]"),
        ("x-api-key: abc", "x-api-key: [redacted]"),
        ("exported value-of-variable", "exported [redacted]"),
        ("start --tokens=output=100 a basic test", "start --tokens=output=100 a basic test"),
    ],
)
def test_diagnostic_is_redacted(monkeypatch, text, expected):
    monkeypatch.setenv("DEPLOY_SECRET", "value-of-variable")
    assert redact_diagnostic(text) == expected


def test_log_record_has_no_secret_of_a_race_and_no_control_character(caplog):
    Secrets(["secret-of-one-race"], process_secrets)
    caplog.set_level(logging.DEBUG)
    try:
        raise ValueError("secret-of-one-race".lower())
    except ValueError:
        get_logger("git_speculate.test").exception("value: %s", "\x1b[2Jsecret-of-one-race")
    assert "value: [redacted]" in caplog.text
    assert "ValueError: [redacted]" in caplog.text
    assert "secret-of-one-race" not in caplog.text


def test_url_password_with_a_space_is_a_secret():
    env = {"DATABASE_URL": "postgres://app:correct horse@db/app"}
    assert find_variable_secrets(env) == ["correct horse"]
