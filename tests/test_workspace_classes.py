"""The interfaces between the workspace classes."""

import inspect
import re

from git_speculate.workspaces.mounted_workspace import HostWorkspace
from git_speculate.workspaces.pod_workspace import PodWorkspace
from git_speculate.workspaces.workspace_sandbox import WorkspaceSandbox


def test_pod_workspace_uses_no_private_member_of_its_base_classes():
    private_names = set(re.findall(r"(?:self|super\(\))\.(_\w+)", inspect.getsource(PodWorkspace)))
    assert private_names <= vars(PodWorkspace).keys()


def test_workspaces_share_one_implementation_of_run():
    assert PodWorkspace.run is HostWorkspace.run is WorkspaceSandbox.run
