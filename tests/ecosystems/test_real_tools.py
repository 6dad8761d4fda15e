"""A validation that passes in the user's shell passes offline in a sandbox, on a candidate's code.

Each project has one dependency, from an index that only the host can reach.
"""

import base64
import hashlib
import io
import json
import os
import shutil
import tarfile
import zipfile

import pytest

from support import TOOLS, in_layered, run_command

pytestmark = [in_layered, pytest.mark.timeout(600)]


def run_shell(project, command):
    return run_command("bash", "-ec", command, cwd=project.path).stdout


def assert_right_candidate_wins(project, install, validate, source, *options):
    """Run `install` on the host, then race a right and a wrong edit of "broken" in `source`."""
    run_shell(project, install)
    project.commit({"NEWS": "installed\n"})
    assert run_command("sh", "-c", validate, cwd=project.path, status=None).returncode != 0
    result = project.run_race(
        "--select=best",
        f"--validate={validate}",
        *options,
        right=f"sed -i s/broken/fixed/ {source}",
        wrong=f"sed -i s/broken/other/ {source}",
        status=None,
    )
    assert result.statuses == {"right": "winner", "wrong": "rejected"}, result["right"].reason
    assert project.git("diff", "--name-only", "main", result.winner.commit) == source


def build_tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.mode = 0o755
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def build_zip_archive(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write_file(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


# Python

PYTHON_SOURCE = "src/thing/__init__.py"
PYPROJECT = """\
[project]
name = "thing"
version = "1"
requires-python = ">=3.11"
dependencies = ["iniconfig"]
"""
HATCHLING = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'


@pytest.fixture
def python_project(project, index, home):
    for wheel in (TOOLS / "wheels").glob("*-none-any.whl"):
        name = wheel.name.split("-")[0].replace("_", "-").lower()
        index.publish_file(f"{name}/{wheel.name}", wheel.read_bytes())
    write_file(home / ".config/pip/pip.conf", f"[global]\nindex-url = {index.url}\n")
    write_file(home / ".config/uv/uv.toml", f'[[index]]\nurl = "{index.url}"\ndefault = true\n')
    project.write(
        {
            "pyproject.toml": PYPROJECT + HATCHLING,
            PYTHON_SOURCE: "STATE = 'broken'\n",
            "check.py": "import iniconfig, thing\nassert thing.STATE == 'fixed'\n",
            ".gitignore": ".venv\nenv\n.tox\n__pycache__\n.pdm-python\n",
        }
    )
    return project


def test_pip_environment_is_lent(python_project):
    install = "python3 -m venv env; env/bin/pip install -e ."
    assert_right_candidate_wins(
        python_project, install, ". env/bin/activate && python check.py", PYTHON_SOURCE
    )


def test_uv_environment_is_lent(python_project, link_programs):
    link_programs("conda/bin/uv")
    assert_right_candidate_wins(python_project, "uv sync", "uv run python check.py", PYTHON_SOURCE)


def test_setup_installs_offline_from_the_uv_cache(python_project, link_programs):
    link_programs("conda/bin/uv")
    setup = "--setup=uv sync --offline"
    assert_right_candidate_wins(
        python_project, "uv sync; rm -r .venv", "uv run python check.py", PYTHON_SOURCE, setup
    )


def test_poetry_environment_is_lent(python_project, link_programs, index):
    link_programs("python/bin/poetry")
    source = f'[[tool.poetry.source]]\nname = "own"\nurl = "{index.url}"\n'
    python_project.write({"pyproject.toml": PYPROJECT + source})
    install = "POETRY_KEYRING_ENABLED=false poetry install"
    assert_right_candidate_wins(
        python_project, install, "poetry run python check.py", PYTHON_SOURCE
    )


def test_pdm_environment_is_lent(python_project, link_programs, index):
    link_programs("pdm/bin/pdm")
    install = f"pdm config check_update false; pdm config pypi.url {index.url}; pdm install"
    assert_right_candidate_wins(python_project, install, "pdm run python check.py", PYTHON_SOURCE)


def test_hatch_environment_is_lent(python_project, link_programs):
    link_programs("python/bin/hatch")
    assert_right_candidate_wins(
        python_project, "hatch env create", "hatch run python check.py", PYTHON_SOURCE
    )


def test_tox_environment_is_lent(python_project, link_programs):
    link_programs("python/bin/tox")
    python_project.write({"tox.ini": "[testenv]\npackage = wheel\ncommands = python check.py\n"})
    assert_right_candidate_wins(python_project, "tox -e py --notest", "tox -e py", PYTHON_SOURCE)


def test_conda_environment_is_lent(project, tools_directory, monkeypatch):
    monkeypatch.setenv("PATH", f"{tools_directory}/conda/condabin:{os.environ['PATH']}")
    project.write({"state": "broken\n"})
    assert_right_candidate_wins(
        project,
        "conda --version",
        "conda run -n base python -c 'import conda' && grep fixed state",
        "state",
    )


# Node


def publish_npm_package(index, name, version, files):
    """Publish the tarball of `files` on `index`. Return its npm registry metadata."""
    archive = build_tarball({f"package/{path}": content for path, content in files.items()})
    index.publish_file(f"tarballs/{name}.tgz", archive)
    digest = base64.b64encode(hashlib.sha512(archive).digest()).decode()
    release = json.loads(files["package.json"])
    release["dist"] = {
        "tarball": f"{index.url}/tarballs/{name}.tgz",
        "integrity": f"sha512-{digest}",
        "shasum": hashlib.sha1(archive).hexdigest(),
    }
    return {"name": name, "dist-tags": {"latest": version}, "versions": {version: release}}


def build_package_json(**extra_fields):
    scripts = {"test": "node check.js"}
    return json.dumps(
        {"name": "thing", "dependencies": {"dep": "1"}, "scripts": scripts, **extra_fields}
    )


@pytest.fixture
def node_project(project, index, home):
    files = {"package.json": '{"name": "dep", "version": "1.0.0"}', "index.js": ""}
    index.publish_file("dep", json.dumps(publish_npm_package(index, "dep", "1.0.0", files)))
    write_file(home / ".npmrc", f"registry={index.url}/\naudit=false\nupdate-notifier=false\n")
    write_file(home / ".yarnrc", f'registry "{index.url}/"\ndisable-self-update-check true\n')
    project.write(
        {
            "package.json": build_package_json(),
            "check.js": "require('dep'); process.exit(require('./thing') == 'fixed' ? 0 : 1)\n",
            "thing.js": "module.exports = 'broken'\n",
            ".gitignore": "node_modules\n",
        }
    )
    return project


@pytest.mark.parametrize(
    ("manager", "offline_install"),
    [
        ("npm", "npm ci --offline"),
        ("pnpm", "pnpm install --offline"),
        ("yarn", "yarn install --offline"),
        ("bun", "bun install --frozen-lockfile"),
    ],
)
def test_node_package_manager_installs_offline(
    node_project, link_programs, manager, offline_install
):
    if manager != "npm":
        link_programs(f"node/node_modules/.bin/{manager}")
    validate = f"node -e \"require('dep')\" && rm -rf node_modules && {offline_install}"
    validate += f" && {manager} run test"
    assert_right_candidate_wins(node_project, f"{manager} install", validate, "thing.js")


def test_corepack_cache_is_lent(node_project, link_programs, index, tools_directory, monkeypatch):
    yarn = tools_directory / "node/node_modules/yarn"
    files = {
        str(path.relative_to(yarn)): path.read_bytes() for path in yarn.rglob("*") if path.is_file()
    }
    version = json.loads(files["package.json"])["version"]
    index.publish_file(
        f"yarn/{version}",
        json.dumps(publish_npm_package(index, "yarn", version, files)["versions"][version]),
    )
    index.publish_file(
        f"yarn/-/yarn-{version}.tgz", (index.directory / "tarballs/yarn.tgz").read_bytes()
    )
    monkeypatch.setenv("COREPACK_NPM_REGISTRY", index.url)
    monkeypatch.setenv("COREPACK_INTEGRITY_KEYS", "0")
    node_project.write({"package.json": build_package_json(packageManager=f"yarn@{version}")})
    link_programs("corepack/node_modules/.bin/corepack")
    install = "corepack enable --install-directory ~/.local/bin yarn; yarn install"
    assert_right_candidate_wins(node_project, install, "yarn test", "thing.js")


# Version managers. Each version is a stub script, since real ones need other download hosts.

PINNED_VERSION_SCRIPT = "#!/bin/sh\necho pinned\n"


def assert_pinned_version_runs(project, install, program):
    project.write({"state": "broken\n"})
    assert_right_candidate_wins(
        project, install, f"{program} | grep pinned && grep fixed state", "state"
    )


def test_mise_selects_the_pinned_version(project, link_programs, home, monkeypatch):
    link_programs("conda/bin/mise")
    data = home / ".local/share/mise"
    write_file(data / "installs/node/99.0.0/bin/node", PINNED_VERSION_SCRIPT, 0o755)
    monkeypatch.setenv("PATH", f"{data}/shims:{os.environ['PATH']}")
    monkeypatch.setenv("MISE_OFFLINE", "1")
    project.write({"mise.toml": '[tools]\nnode = "99.0.0"\n[env]\nA = "1"\n'})
    assert_pinned_version_runs(project, "mise trust; mise reshim", "node")


def test_fnm_selects_the_pinned_version(project, link_programs, home, monkeypatch):
    link_programs("conda/bin/fnm")
    write_file(
        home / ".local/share/fnm/node-versions/v99.0.0/installation/bin/node",
        PINNED_VERSION_SCRIPT,
        0o755,
    )
    path = run_shell(project, 'eval "$(fnm env --shell bash)"; fnm use 99 >&2; echo "$PATH"')
    monkeypatch.setenv("PATH", path.strip())
    assert_pinned_version_runs(project, "true", "node")


def test_rbenv_selects_the_pinned_version(project, home, monkeypatch):
    write_file(home / ".rbenv/versions/9.9.9/bin/ruby", PINNED_VERSION_SCRIPT, 0o755)
    monkeypatch.setenv("PATH", f"{home}/.rbenv/shims:{os.environ['PATH']}")
    assert_pinned_version_runs(project, "rbenv rehash; rbenv global 9.9.9", "ruby")


# Compiled languages, and Ruby


def test_rustup_toolchain_and_cargo_registry_are_lent(
    project, index, home, tools_directory, monkeypatch
):
    if not (tools_directory / "rust").exists():
        pytest.skip("rustup is not installed")
    (home / ".cargo/bin").mkdir(parents=True)
    shutil.copy(tools_directory / "rust/rustup", home / ".cargo/bin")
    for proxy in ("cargo", "rustc", "rustdoc"):
        (home / ".cargo/bin" / proxy).symlink_to("rustup")
    monkeypatch.setenv("PATH", f"{home}/.cargo/bin:{os.environ['PATH']}")
    package = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    crate = build_tarball(
        {"mine-1.0.0/Cargo.toml": package.format("mine"), "mine-1.0.0/src/lib.rs": ""}
    )
    checksum = hashlib.sha256(crate).hexdigest()
    release = {"name": "mine", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum}
    index.publish_file("config.json", json.dumps({"dl": index.url}))
    index.publish_file("mi/ne/mine", json.dumps(release))
    index.publish_file("mine/1.0.0/download", crate)
    write_file(home / ".cargo/config.toml", f'[registries.own]\nindex = "sparse+{index.url}/"\n')
    dependency = '[dependencies]\nmine = { version = "1", registry = "own" }\n'
    project.write(
        {
            "Cargo.toml": package.format("thing") + dependency,
            "src/main.rs": 'fn main() { assert_eq!("broken", "fixed") }\n',
            ".gitignore": "target\n",
        }
    )
    toolchain = tools_directory / "rust/toolchain"
    install = f"rustup toolchain link own {toolchain}; rustup default own; cargo fetch"
    assert_right_candidate_wins(project, install, "cargo run", "src/main.rs")


def test_go_module_cache_is_lent(project, link_programs, index):
    link_programs("conda/bin/go")
    module = "module example.com/dep\n"
    files = {
        "example.com/dep@v1.0.0/go.mod": module,
        "example.com/dep@v1.0.0/a.go": "package dep\n",
    }
    index.publish_file("example.com/dep/@v/v1.0.0.mod", module)
    index.publish_file("example.com/dep/@v/v1.0.0.info", '{"Version": "v1.0.0"}')
    index.publish_file("example.com/dep/@v/v1.0.0.zip", build_zip_archive(files))
    project.write(
        {
            "go.mod": "module thing\ngo 1.21\nrequire example.com/dep v1.0.0\n",
            "main.go": 'package main\nimport _ "example.com/dep"\n'
            'func main() { if "broken" != "fixed" { panic(1) } }\n',
        }
    )
    install = f"go env -w GOPROXY={index.url} GOSUMDB=off GOFLAGS=-modcacherw; go mod tidy"
    assert_right_candidate_wins(project, install, "go run .", "main.go")


def build_pom(name, body):
    return (
        "<project><modelVersion>4.0.0</modelVersion><groupId>own</groupId>"
        f"<artifactId>{name}</artifactId><version>1</version>{body}</project>"
    )


def test_maven_cache_is_lent(project, index, home):
    index.publish_file(
        "own/parent/1/parent-1.pom", build_pom("parent", "<packaging>pom</packaging>")
    )
    mirror = f"<mirror><id>own</id><mirrorOf>*</mirrorOf><url>{index.url}</url></mirror>"
    write_file(home / ".m2/settings.xml", f"<settings><mirrors>{mirror}</mirrors></settings>")
    parent = "<groupId>own</groupId><artifactId>parent</artifactId><version>1</version>"
    project.write(
        {"pom.xml": build_pom("thing", f"<parent>{parent}</parent>"), "state": "broken\n"}
    )
    # Java reads the home directory from the passwd entry, and not from HOME.
    install = f"MAVEN_OPTS=-Duser.home={home} mvn -B validate"
    assert_right_candidate_wins(project, install, "grep fixed state && mvn -B validate", "state")


def test_gradle_cache_is_lent(project, link_programs, index, home, monkeypatch):
    link_programs("gradle/bin/gradle")
    monkeypatch.setenv("GRADLE_USER_HOME", str(home / ".gradle"))
    index.publish_file("own/dep/1/dep-1.pom", build_pom("dep", ""))
    index.publish_file("own/dep/1/dep-1.jar", build_zip_archive({"file": ""}))
    build = (
        f"repositories {{ maven {{ url = '{index.url}'; allowInsecureProtocol = true }} }}\n"
        "configurations { used }\ndependencies { used 'own:dep:1' }\n"
        "println configurations.used.singleFile\n"
    )
    project.write({"build.gradle": build, "state": "broken\n", ".gitignore": ".gradle\nbuild\n"})
    gradle = "gradle --no-daemon -q help"
    assert_right_candidate_wins(project, gradle, f"grep fixed state && {gradle}", "state")


def test_bundler_gems_are_lent(project, home, tmp_path, monkeypatch):
    monkeypatch.setenv("GEM_HOME", str(home / "gems"))
    fields = "s.name = s.summary = s.author = 'mine'; s.version = '1'; s.files = ['lib/mine.rb']"
    write_file(tmp_path / "gem/mine.gemspec", f"Gem::Specification.new {{ |s| {fields} }}")
    write_file(tmp_path / "gem/lib/mine.rb", "")
    project.write({"Gemfile": "gem 'mine'\n", "state": "broken\n"})
    install = f"(cd {tmp_path}/gem; gem build; gem install -l *.gem); bundle install --local"
    assert_right_candidate_wins(
        project, install, "bundle exec ruby -r mine -e '' && grep fixed state", "state"
    )


def test_cmake_build_hits_the_lent_ccache(project, link_programs, monkeypatch):
    link_programs("conda/bin/ccache")
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", "ccache")
    project.write(
        {
            "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(thing C)\n"
            "add_executable(thing main.c same.c)\n",
            "main.c": '#include <string.h>\nint main() { return !!strcmp("broken", "fixed"); }\n',
            "same.c": "int same;\n",
        }
    )
    build = "cmake -B build && ccache -z && cmake --build build"
    check_cache_hit = "ccache --print-stats | grep -E '^direct_cache_hit.[1-9]'"
    assert_right_candidate_wins(
        project, build, f"{build} && {check_cache_hit} && build/thing", "main.c"
    )
