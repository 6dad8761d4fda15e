"""Fixtures for the cluster of scripts/test-cluster. Without it, no test here is collected."""

import gc
import shutil
from contextlib import closing

import pytest
import tomli_w
from namespaces import IMAGE, PYTHON_IMAGE, Namespace, enforce_policies

from git_speculate.sandboxes.kubernetes.provider import KubernetesProvider
from support import OUTER_ENVIRONMENT, Project, wait_until

if "CLUSTER_STATE" not in OUTER_ENVIRONMENT:
    collect_ignore_glob = ["*.py"]


class PodProject(Project):
    """A project whose races run in `namespace`."""

    def __init__(self, path, namespace, config):
        super().__init__(path, "kubernetes", None)
        self.namespace = namespace
        self._config = config
        self.configure()

    def configure(self, sandbox=None, **settings):
        kubernetes = {"keeper_image": PYTHON_IMAGE, "lease": "30s"} | settings
        kubernetes = {name: value for name, value in kubernetes.items() if value}
        self._config.parent.mkdir(parents=True, exist_ok=True)
        sandbox = {"provider": "kubernetes", "image": IMAGE, "kubernetes": kubernetes} | (
            sandbox or {}
        )
        self._config.write_text(tomli_w.dumps({"sandbox": sandbox}))

    @property
    def sandbox(self):
        return {"provider": "kubernetes"}

    def wait_for_log_line(self, name, line):
        def is_logged():
            logs = self.path.glob(f".git/outpost/races/*/logs/{name}.log")
            return any(line in log.read_text().splitlines() for log in logs)

        wait_until(is_logged, 120)


@pytest.fixture(scope="session")
def podman_host():
    """A nonexistent socket, since these tests do not use Podman."""
    return "unix:///nonexistent"


@pytest.fixture(scope="session", autouse=True)
def enforced_policies():
    enforce_policies()


@pytest.fixture
def namespace(home, programs, monkeypatch):
    with closing(Namespace()) as namespace:
        (programs / "kubectl").symlink_to(shutil.which("kubectl", path=OUTER_ENVIRONMENT["PATH"]))
        namespace.write_kubeconfig(home / "kubeconfig")
        monkeypatch.setenv("KUBECONFIG", str(home / "kubeconfig"))
        yield namespace


@pytest.fixture
def empty_project(tmp_path, home, namespace):
    config = home / ".config/git-speculate/speculate.toml"
    project = PodProject(tmp_path / "project", namespace, config)
    yield project
    for child in project.children:
        child.kill()
        child.communicate()
    for instance in gc.get_objects():  # pytest keeps the providers of its fixtures alive
        if type(instance) is KubernetesProvider:
            instance.close()
