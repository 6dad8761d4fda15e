"""The workspace contract, on pods."""

from test_workspace_contract import *  # noqa: F403

pytestmark = []
