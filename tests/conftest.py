import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from support import (
    OUTER_ENVIRONMENT,
    ROOT,
    Gate,
    Project,
    require_tool,
    run_command,
    run_podman_service,
    wait_until,
)

NONEXISTENT_PODMAN_URL = "unix:///nonexistent/podman.sock"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


@pytest.hookimpl(tryfirst=True)  # before -m reads the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if getattr(item, "callspec", None) and item.callspec.params.get("mode", "none") != "none":
            item.add_marker(pytest.mark.podman)
        if item.get_closest_marker("rootful"):
            item.add_marker(pytest.mark.skipif(os.getuid() != 0, reason="requires root"))
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def podman_host():
    """The URL of a Podman service. A test that requests this gets it as CONTAINER_HOST."""
    with run_podman_service() as url:
        yield url


@pytest.fixture(scope="session")
def image():
    """The name of a container image with BusyBox, git and bash."""
    name = f"localhost/git-speculate-test:{os.getpid()}"
    run_command(ROOT / "scripts/import-image", name, "/usr/bin/bash", env=OUTER_ENVIRONMENT)
    yield name
    run_command("podman", "untag", name, env=OUTER_ENVIRONMENT)


@pytest.fixture(autouse=True)
def home(request, tmp_path, monkeypatch):
    """A temporary HOME, in an environment without the user's settings and credentials.

    Podman starts only for a test that is marked `podman` or requests `podman_host`. For any other,
    CONTAINER_HOST names a nonexistent socket, so that it cannot reach the user's Podman service.
    """
    if request.node.get_closest_marker("podman") or "podman_host" in request.fixturenames:
        podman_url = request.getfixturevalue("podman_host")
    else:
        podman_url = NONEXISTENT_PODMAN_URL
    home = tmp_path / "home"
    home.mkdir()
    (home / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.com\n[protocol.file]\nallow = always\n"
        "[gc]\nauto = 0\n[maintenance]\nauto = false\n"
    )
    for name in os.environ.keys() - {
        "SPECULATE_TEST_ALL",
        "XDG_RUNTIME_DIR",
        "PYTEST_CURRENT_TEST",
    }:
        monkeypatch.delenv(name)
    programs = tmp_path / "programs/bin"
    programs.mkdir(parents=True)
    shutil.copy(Path(sys.executable).with_name("git-speculate"), programs)
    path = f"{programs}:/usr/local/bin:/usr/bin:/bin:/usr/sbin"
    environment = {
        "HOME": home,
        "PATH": path,
        "LANG": "C.UTF-8",
        "GIT_CONFIG_NOSYSTEM": 1,
        "CONTAINER_HOST": podman_url,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    return home


@pytest.fixture
def programs(tmp_path):
    """The first directory on PATH."""
    return tmp_path / "programs/bin"


@pytest.fixture
def newest_git(programs):
    (programs / "git").symlink_to(require_tool("git/bin/git"))


@pytest.fixture(params=["system git", "newest git"])
def either_git(request):
    if request.param == "newest git":
        request.getfixturevalue("newest_git")


@pytest.fixture
def mode():
    """The sandbox mode. `support.in_modes` overrides this default by parametrization."""
    return "none"


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").mkdir()
    return Gate(tmp_path / "gate")


@pytest.fixture
def empty_project(tmp_path, mode, gate):
    """A `Project` whose directory does not exist yet."""
    project = Project(tmp_path / "project", mode, gate)
    yield project
    for child in project.children:
        child.kill()
        child.wait()
    if mode != "none" and project.path.exists():
        wait_until(lambda: not project.list_containers())


@pytest.fixture
def project(empty_project):
    return empty_project.init()


@pytest.fixture
def podman_storage(monkeypatch):
    """Point XDG_DATA_HOME at the real rootless storage, for a test that starts Podman itself."""
    monkeypatch.setenv(
        "XDG_DATA_HOME",
        OUTER_ENVIRONMENT.get("XDG_DATA_HOME") or f"{OUTER_ENVIRONMENT['HOME']}/.local/share",
    )
