"""Detecting a project's setup and validation commands from its tracked files."""

import json
import posixpath
import re
import shlex
import shutil
import tomllib
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from git_speculate.repo.repository import Repository

NODE_IMAGE = "node:26"
_PYTHON_IMAGE = "python:3.15"
_GCC_IMAGE = "gcc:14"

_NODE_LOCK_FILES = frozendict(
    pnpm=("pnpm-lock.yaml",),
    yarn=("yarn.lock",),
    bun=("bun.lock", "bun.lockb"),
    npm=("package-lock.json", "npm-shrinkwrap.json"),
)
# Each package manager's command with a lock file, and without one.
_NODE_INSTALL_COMMANDS = frozendict(
    npm=("npm ci", "npm install --no-package-lock"),
    pnpm=("pnpm install --frozen-lockfile", "pnpm install --no-lockfile"),
    yarn=("yarn install --frozen-lockfile", "yarn install"),
    bun=("bun install --frozen-lockfile", "bun install --no-save"),
)
_NODE_CONFIG_FILES = (".npmrc", ".yarnrc", ".yarnrc.yml", "pnpm-workspace.yaml", ".pnpmfile.cjs")
_NODE_SETUP_INPUTS = (
    *("package.json", *[*names for names in _NODE_LOCK_FILES.values()], *_NODE_CONFIG_FILES),
    *("bunfig.toml", "*.patch", ".nvmrc", ".node-version"),
)
_INSTALL_SCRIPT_NAME = re.compile(r"(pre|post)?(install|prepare)|prepublish|dependencies")
# Install scripts that are known to read no source file.
_SOURCE_INDEPENDENT_SCRIPT = re.compile(
    r"(npx )?(husky( install)?|lefthook install|simple-git-hooks|only-allow \w+)"
)
# Settings that copy a local package into node_modules instead of linking it.
_NODE_COPY_SETTING = re.compile(r'(?i)"file:|"injected"|install-links|inject-?workspace-?packages')

_PYTHON_SETUP_INPUTS = (
    *("pyproject.toml", "setup.cfg", "requirements*.txt", "constraints*.txt", "requirements/"),
    *("uv.lock", "uv.toml", "poetry.lock", "pdm.lock", "Pipfile", "Pipfile.lock"),
    ".python-version",
)
# An editable install by one of these backends only links to the sources.
_PURE_PYTHON_BACKENDS = ("setuptools", "hatchling", "flit_core", "poetry", "pdm", "uv_build")
_PYTHON_BUILD_FILES = ("setup.py", "hatch_build.py", "pdm_build.py", "*.pyx")
# Settings that make an install compile, generate or copy the project's files.
_PYTHON_BUILD_SETTING = re.compile(
    r"ext-modules|cmdclass|setuptools-rust|\.hooks\b|force-include|shared-data|tool\.poetry\.build"
    r"|^build\s*=|custom-hook|run-setuptools|editable(_mode)?\s*=\s*(false|strict)|file://"
    r"|\bpath\s*=(?!.*(editable|develop)\s*=\s*true)(?=.*\})|^\.",
    re.MULTILINE,
)


class ProjectProfile(NamedTuple):
    """A project's commands and toolchain."""

    language: str | None
    validate: str | None
    programs: list[str]  # those whose versions `doctor` compares
    image: str  # the base image of its Containerfile
    setup: str | None = None
    setup_inputs: list[str] | None = None  # None if `setup` builds from the sources
    image_setup: str | None = None  # the command that installs what `image` lacks


class _TrackedFiles:
    """The checkout's tracked files. A missing or malformed file reads as empty."""

    def __init__(self, repo: Repository) -> None:
        self._root = repo.root
        paths = sorted(repo.git.read_records("ls-files", "-z"))
        self._names = {path: posixpath.basename(path) for path in paths}

    def __contains__(self, path: str) -> bool:
        return path in self._names

    def find_by_name(self, *globs: str) -> list[str]:
        """Return the paths, at any depth, whose base name matches one of `globs`."""
        names = self._names.items()
        return [path for path, name in names if any(fnmatchcase(name, glob) for glob in globs)]

    def filter_globs(self, *globs: str) -> list[str]:
        """Return the `globs` that match a file, with the semantics of `setup_inputs`."""
        names = set(self._names.values())

        def has_match(glob: str) -> bool:
            if glob.endswith("/"):
                return any(path.startswith(glob) for path in self._names)
            return any(fnmatchcase(name, glob) for name in names)

        return list(filter(has_match, globs))

    def read_text(self, path: str) -> str:
        if path in self and (self._root / path).is_file():
            return (self._root / path).read_text("utf-8-sig", errors="replace")
        return ""

    def read_table(self, path: str, *keys: str) -> dict[str, Any]:
        """Return the table under `keys` in the JSON or TOML file at `path`."""
        text = self.read_text(path)
        try:
            document = json.loads(text) if path.endswith(".json") else tomllib.loads(text)
        except ValueError:
            return {}
        return _get_table(document, *keys)


def detect_project(repo: Repository) -> ProjectProfile:
    """Return the first matching profile with a validation command, or the first, or a default."""
    gradle_files = ("build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts")
    # Many projects have a package.json, a requirements.txt or a Makefile only for their tooling.
    detectors = (
        (_describe_rust_project, "Cargo.toml"),
        (_describe_go_project, "go.mod"),
        (_describe_maven_project, "pom.xml"),
        (_describe_gradle_project, *gradle_files),
        (_describe_python_project, "pyproject.toml", "setup.py", "Pipfile", "environment.yml"),
        (_describe_ruby_project, "Gemfile"),
        (_describe_node_project, "package.json"),
        (_describe_cmake_project, "CMakeLists.txt"),
        (_describe_python_project, "requirements.txt", "tox.ini"),
        (_describe_make_project, "Makefile", "GNUmakefile"),
    )
    files = _TrackedFiles(repo)
    profiles = [
        describe(files) for describe, *paths in detectors if any(path in files for path in paths)
    ]
    profiles.append(ProjectProfile(None, None, [], NODE_IMAGE))
    return next((profile for profile in profiles if profile.validate), profiles[0])


def _get_table(value: object, *keys: str) -> dict[str, Any]:
    """Return the table under `keys` in `value`, or an empty one if another type is there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _describe_node_project(files: _TrackedFiles) -> ProjectProfile:
    manifest = files.read_table("package.json")
    locked_managers = [
        name for name, paths in _NODE_LOCK_FILES.items() if any(path in files for path in paths)
    ]
    manager = str(manifest.get("packageManager")).partition("@")[0]
    if manager not in _NODE_INSTALL_COMMANDS:
        manager = locked_managers[0] if locked_managers else "npm"

    setup = _NODE_INSTALL_COMMANDS[manager][0 if manager in locked_managers else 1]
    if manager == "yarn" and "__metadata:" in files.read_text("yarn.lock"):
        setup = "yarn install --immutable"  # Yarn 2 and later
    inputs = None
    if not _is_node_install_source_dependent(files):
        inputs = files.filter_globs(*_NODE_SETUP_INPUTS)
    elif setup != "npm ci":
        setup = f"rm -rf node_modules && {setup}"  # otherwise the install is a no-op

    # NODE_IMAGE includes npm, but neither Corepack nor Yarn.
    image_setup = None if manager == "npm" else f"npm install -g {manager}"
    if "packageManager" in manifest and manager != "bun":
        image_setup = "npm install -g corepack && corepack enable"
    test = _get_node_test_command(files, manifest, manager)
    return ProjectProfile("Node", test, ["node", manager], NODE_IMAGE, setup, inputs, image_setup)


def _get_node_test_command(
    files: _TrackedFiles, manifest: dict[str, Any], manager: str
) -> str | None:
    scripts = _get_table(manifest, "scripts")
    if "test" not in scripts or "no test specified" in str(scripts["test"]):
        return "bun test" if manager == "bun" else None
    command = "bun run test" if manager == "bun" else f"{manager} test"
    entry_point = manifest.get("main")
    needs_build = isinstance(entry_point, str) and posixpath.normpath(entry_point) not in files
    has_build_step = "build" in f"{scripts.get('pretest')} {scripts['test']}"
    if "build" in scripts and needs_build and not has_build_step:
        return f"{manager} run build && {command}"
    return command


def _is_node_install_source_dependent(files: _TrackedFiles) -> bool:
    for path in files.find_by_name("package.json", *_NODE_CONFIG_FILES):
        if _NODE_COPY_SETTING.search(files.read_text(path)):
            return True
        for name, command in files.read_table(path, "scripts").items():
            is_install_script = _INSTALL_SCRIPT_NAME.fullmatch(name)
            if is_install_script and not _SOURCE_INDEPENDENT_SCRIPT.fullmatch(str(command)):
                return True
    return bool(files.find_by_name("binding.gyp"))


def _describe_python_project(files: _TrackedFiles) -> ProjectProfile:
    tools = files.read_table("pyproject.toml", "tool")
    needs_build = _is_python_install_source_dependent(files)
    venv_test = ".venv/bin/python -m pytest -q"

    def create_profile(tool: str | None, validate: str, setup: str | None = None) -> ProjectProfile:
        inputs = files.filter_globs(*_PYTHON_SETUP_INPUTS) if setup and not needs_build else None
        programs = ["python3", tool] if tool else ["python3"]
        install = f"pip install {tool}" if tool else None
        return ProjectProfile("Python", validate, programs, _PYTHON_IMAGE, setup, inputs, install)

    if "uv.lock" in files:
        return create_profile("uv", venv_test, _build_uv_setup_command(files, needs_build))
    if "poetry.lock" in files or "poetry" in tools:
        return create_profile("poetry", "poetry run pytest -q", "poetry install")
    if "pdm.lock" in files:
        setup = "pdm sync --reinstall" if needs_build else "pdm sync"
        return create_profile("pdm", "pdm run pytest -q", setup)
    if "Pipfile" in files:
        setup = "pipenv sync --dev" if "Pipfile.lock" in files else "pipenv install --dev"
        return create_profile("pipenv", "pipenv run pytest -q", setup)

    # These tools manage their own environments, and update them when they run the tests.
    environments = _get_table(tools, "hatch", "envs") | files.read_table("hatch.toml", "envs")
    if environments and not needs_build:
        has_script = "test" in _get_table(environments, "default", "scripts")
        return create_profile("hatch", "hatch run test" if has_script else "hatch test")
    if ("tox.ini" in files or "tox.toml" in files or "tox" in tools) and shutil.which("tox"):
        return create_profile("tox", "tox -e py")
    match = re.search(r"(?m)^name:\s*([\w.-]+)", files.read_text("environment.yml"))
    if match and not needs_build:
        validate = f"conda run -n {match[1]} python -m pytest -q"
        return ProjectProfile("Python", validate, ["conda"], _PYTHON_IMAGE)
    return create_profile(None, venv_test, _build_pip_setup_command(files))


def _build_uv_setup_command(files: _TrackedFiles, needs_build: bool) -> str:
    command = "uv sync --frozen --all-extras"
    if needs_build:  # uv rebuilds a local package only when its manifest changes
        for package in files.read_table("uv.lock").get("package", []):
            if _get_table(package, "source").keys() & {"editable", "directory"}:
                command += f" --reinstall-package {shlex.quote(package['name'])}"
    if 'name = "pytest"' not in files.read_text("uv.lock"):
        command += " && uv pip install pytest"
    return command


def _build_pip_setup_command(files: _TrackedFiles) -> str:
    manifest = files.read_table("pyproject.toml")
    arguments = ["pytest"]
    for path in files.find_by_name("requirements*.txt"):
        if re.fullmatch(r"requirements([-_](dev|tests?))?\.txt", path):
            arguments += ["-r", path]
    if "setup.py" in files or manifest.keys() & {"project", "build-system"}:
        extras = _get_table(manifest, "project", "optional-dependencies")
        test_extras = [name for name in ("test", "tests", "testing", "dev") if name in extras]
        arguments += ["-e", f".[{test_extras[0]}]" if test_extras else "."]
    return f"python3 -m venv .venv && .venv/bin/pip install {shlex.join(arguments)}"


def _is_python_install_source_dependent(files: _TrackedFiles) -> bool:
    if files.find_by_name(*_PYTHON_BUILD_FILES):
        return True
    for path in files.find_by_name("pyproject.toml"):
        backend = files.read_table(path, "build-system").get("build-backend", "setuptools")
        if not str(backend).startswith(_PURE_PYTHON_BACKENDS):
            return True
    paths = files.find_by_name("pyproject.toml", "hatch.toml", "Pipfile", "requirements*.txt")
    return any(_PYTHON_BUILD_SETTING.search(files.read_text(path)) for path in paths)


def _describe_rust_project(files: _TrackedFiles) -> ProjectProfile:
    is_workspace = "workspace" in files.read_table("Cargo.toml")
    validate = "cargo test --workspace" if is_workspace else "cargo test"
    inputs = files.filter_globs("Cargo.toml", "Cargo.lock", "rust-toolchain*")
    return ProjectProfile("Rust", validate, ["cargo", "rustc"], "rust:1", "cargo fetch", inputs)


def _describe_go_project(files: _TrackedFiles) -> ProjectProfile:
    inputs = files.filter_globs("go.mod", "go.sum", "go.work", "go.work.sum")
    return ProjectProfile("Go", "go test ./...", ["go"], "golang:1", "go mod download", inputs)


def _describe_maven_project(files: _TrackedFiles) -> ProjectProfile:
    program = "./mvnw" if "mvnw" in files else "mvn"
    return ProjectProfile("Java", f"{program} --batch-mode test", ["java", "mvn"], "maven:3")


def _describe_gradle_project(files: _TrackedFiles) -> ProjectProfile:
    program = "./gradlew" if "gradlew" in files else "gradle"
    return ProjectProfile("Java", f"{program} --no-daemon test", ["java", "gradle"], "gradle:jdk21")


def _describe_ruby_project(files: _TrackedFiles) -> ProjectProfile:
    validate = None
    if files.find_by_name("*_spec.rb"):
        validate = "bundle exec rspec"
    elif "bin/rails" in files:
        validate = "bin/rails test"
    elif "Rakefile" in files:
        validate = "bundle exec rake test"
    if validate and files.find_by_name("extconf.rb") and "Rakefile" in files:
        validate = f"bundle exec rake compile && {validate}"
    inputs = files.filter_globs("Gemfile", "Gemfile.lock", "*.gemspec", ".ruby-version")
    return ProjectProfile("Ruby", validate, ["ruby", "bundle"], "ruby:3", "bundle install", inputs)


def _describe_cmake_project(files: _TrackedFiles) -> ProjectProfile:
    # The build directory is outside the workspace, so that an agent cannot commit it.
    validate = (
        'cmake -B "$HOME/build" && cmake --build "$HOME/build" --parallel 4 && '
        'ctest --test-dir "$HOME/build" --output-on-failure --no-tests=error'
    )
    programs, install = ["cmake", "cc", "c++"], "apt-get update && apt-get install -y cmake"
    return ProjectProfile("CMake", validate, programs, _GCC_IMAGE, image_setup=install)


def _describe_make_project(files: _TrackedFiles) -> ProjectProfile:
    rules = files.read_text("GNUmakefile") or files.read_text("Makefile")
    targets = [name for name in ("test", "check", "tests") if re.search(rf"(?m)^{name}\s*:", rules)]
    validate = f"make {targets[0]}" if targets else None
    return ProjectProfile("Make", validate, ["make", "cc"], _GCC_IMAGE)
