"""Loggers whose records are safe to print or to attach to a bug report."""

import logging

from git_speculate.util.redaction import redact_diagnostic
from git_speculate.util.text import strip_control_characters

ROOT_LOGGER_NAME = "git_speculate"
_MAX_MESSAGE_LENGTH = 4000


def get_logger(module_name: str) -> logging.Logger:
    """Return the logger of `module_name`. Its records are redacted before any handler gets them."""
    logger = logging.getLogger(module_name)
    logger.addFilter(_redact_record)
    return logger


def _redact_record(record: logging.LogRecord) -> bool:
    message = redact_diagnostic(record.getMessage())[:_MAX_MESSAGE_LENGTH]
    if record.exc_info:
        message += "\n" + redact_diagnostic(logging.Formatter().formatException(record.exc_info))
    record.msg = strip_control_characters(message)
    record.args = record.exc_info = None
    return True


logging.getLogger(ROOT_LOGGER_NAME).addHandler(logging.NullHandler())
