"""The entry point of the keeper container."""

from __future__ import annotations

import json

from git_speculate.sandboxes.kubernetes.pod_runtime.hub import HubServer
from git_speculate.sandboxes.kubernetes.pod_runtime.keeper import KeeperServer


def main(program: str, settings_json: str) -> None:
    server_class = HubServer if program == "hub" else KeeperServer
    server_class(**json.loads(settings_json)).run()
