"""The package, installed outside the checkout."""

import os
import shutil
import sys

import pytest

from support import RIGHT, ROOT, WRONG, require_tool, run_command


@pytest.fixture
def source(empty_project, tmp_path):
    """A repository with the files of this checkout."""
    source = empty_project.at(tmp_path / "source")
    for name in ("git_speculate", "hooks", "man", "scripts"):
        shutil.copytree(ROOT / name, source.path / name)
    source.git("init")
    source.commit(
        {
            name: (ROOT / name).read_bytes()
            for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore")
        }
    )
    return source.path


@pytest.fixture
def offline_pip(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(require_tool("wheels")))


def install_package(installer, package, prefix):
    """Install `package` so that `prefix` has its bin/ and share/man/."""
    python = os.path.realpath(sys.executable)
    program = (sys.executable, "-m", installer)
    if installer == "pip":
        run_command(python, "-m", "venv", "--without-pip", prefix)
        run_command(*program, "--python", prefix / "bin/python", "install", "--no-compile", package)
    elif installer == "pipx":
        env = os.environ | {
            "PIPX_HOME": f"{prefix}/pipx",
            "PIPX_BIN_DIR": f"{prefix}/bin",
            "PIPX_MAN_DIR": f"{prefix}/share/man",
        }
        run_command(*program, "install", "--backend=pip", f"--python={python}", package, env=env)
    else:
        env = os.environ | {"UV_TOOL_DIR": f"{prefix}/uv", "UV_TOOL_BIN_DIR": f"{prefix}/bin"}
        offline = ("--no-index", f"--find-links={require_tool('wheels')}")
        run_command(*program, "tool", "install", *offline, f"--python={python}", package, env=env)
        # uv installs no man pages, so the manual has the user link them.
        (prefix / "share").symlink_to(prefix / "uv/git-speculate/share")


@pytest.mark.full
@pytest.mark.usefixtures("podman_host")
@pytest.mark.parametrize("origin", ["wheel", "git URL"])
@pytest.mark.parametrize("installer", ["pip", "pipx", "uv"])
def test_installed_package_provides_races_guard_and_man_pages(
    project, source, offline_pip, tmp_path, monkeypatch, origin, installer
):
    pip = (sys.executable, "-m", "pip")
    package = f"git+{source.as_uri()}"
    if origin == "wheel":
        run_command(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    prefix = tmp_path / "prefix"
    install_package(installer, package, prefix)
    shutil.rmtree(source)
    monkeypatch.setenv("PATH", f"{prefix}/bin:/usr/bin:/bin")

    project.mode = "plain"
    result = project.run_race("--select=best", a=RIGHT, b=WRONG)
    project.run_cli("hook", "install")
    project.git("merge", result["b"].branch, status=128)
    project.git("merge", result.winner.branch)
    assert project.git("config", "outpost.python").startswith(str(prefix))
    assert "GIT-SPECULATE(1)" in project.run_cli("--help").stdout
    assert "--idle-timeout" in run_command("man", "git-speculate-start").stdout
    assert "complete" in project.run_cli("completion", "bash").stdout


@pytest.mark.full
def test_demo_installs_the_package_and_reports_missing_podman(
    source, offline_pip, programs, monkeypatch, tmp_path
):
    (programs / "git-speculate").unlink()
    (programs / "python3.15").symlink_to(os.path.realpath(sys.executable))
    (programs / "podman").symlink_to("/bin/false")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    output = run_command(source / "scripts/demo").stdout
    assert "--sandbox none" in output
    rows = [line.split()[:3] for line in output.splitlines()]
    assert ["lazy", "runner-up", "unproven"] in rows
    assert ["hasty", "runner-up", "proven"] in rows
    assert ["careful", "winner", "proven"] in rows
