"""A sandbox gets the user's executables and their runtime dependencies, and no other files.

These tests use stub scripts as tools; tests/ecosystems runs the real ones.
"""

import base64
import logging
import os
import shutil

import pytest
import yaml

from git_speculate.toolchains.package_indexes import find_package_indexes
from git_speculate.toolchains.toolchain import Toolchain
from git_speculate.util.mounts import SANDBOX_HOME, Mount
from support import RIGHT, in_plain, run_command

SECRET = "DUMMY-secret"
PRIVATE_KEY = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"
CERTIFICATE = "-----BEGIN CERTIFICATE-----\npublic\n-----END CERTIFICATE-----\n"


def write_file(path, text=SECRET, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def write_script(path, body):
    return write_file(path, f"#!/bin/sh\n{body}\n", 0o755)


def create_symlink(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def create_virtualenv(path):
    """Create a virtualenv at `path`. Return its site-packages directory."""
    run_command("/usr/bin/python3", "-m", "venv", "--without-pip", path)
    (site_packages,) = path.glob("lib/*/site-packages")
    return site_packages


def append_text(path, text):
    path.write_text(path.read_text() + text)


def run_in_sandbox(project, command, *options):
    """Run `command` in a candidate's sandbox. Return the lines of its stdout and stderr."""
    output_file = project.gate.path / "report"
    project.run_race(*options, a=f"({command}) >{output_file} 2>&1; {RIGHT}")
    return output_file.read_text().splitlines()


def build_secret_search(*directories):
    """Return a command that lists SECRET's occurrences in `directories`, $HOME and variables."""
    paths = " ".join(map(str, directories))
    return f"grep -Rls 'DUMM[Y]' {paths} $HOME; env | grep 'DUMM[Y]'"


@pytest.fixture
def prepend_path(monkeypatch):
    def prepend_directories(*directories):
        monkeypatch.setenv("PATH", ":".join([*map(str, directories), os.environ["PATH"]]))

    return prepend_directories


@in_plain
def test_path_directory_exposes_only_its_executables(project, home, prepend_path):
    write_script(home / "bin/hello", "echo hello")
    create_symlink(home / "bin/.env", write_file(home / ".secrets/env", mode=0o600))
    create_symlink(home / "bin/documents", write_file(home / "Documents/tax.txt").parent)
    create_symlink(home / "bin/project", project.path)
    write_file(project.path / "build/local")
    project.git("remote", "add", "origin", f"https://user:{SECRET}@example.invalid/r")
    write_file(home / "scripts/deploy/.env")
    write_file(home / "scripts/service-account.json")
    write_file(home / "scripts/executable.env", mode=0o755)
    write_script(home / "infra/bin/deploy", '. "$(dirname "$0")/../lib/common.sh"')
    write_file(home / "infra/lib/common.sh", 'cat "$(dirname "$0")/../share/deploy/banner"')
    write_file(home / "infra/share/deploy/banner", "deployed\n")
    for name in ("conf/database.yml", "ssl/private/server.key", "lib/a/b/notes", "share/clients"):
        write_file(home / "infra" / name)
    prepend_path(home / "bin", home / "scripts", home / "infra/bin")
    assert run_in_sandbox(project, f"hello; deploy; {build_secret_search(home)}") == [
        "hello",
        "deployed",
    ]


@pytest.mark.full
@in_plain
def test_installation_is_scanned_recursively_and_rescanned_after_a_change(
    project, home, prepend_path
):
    prefix = home / "opt/tool"
    (prefix / "bin").mkdir(parents=True)
    shutil.copy("/bin/cat", prefix / "bin/show")
    write_file(prefix / "share/tool/a/b/data", "data\n")
    write_file(
        prefix / "lib/node_modules/package/test/key.pem", PRIVATE_KEY.replace(SECRET, "public")
    )
    write_file(prefix / "lib/node_modules/package/deep/.env")
    write_file(prefix / "lib/a/b/c/d/id_ed25519")
    write_file(prefix / "lib/a/closed", mode=0o600)
    write_file(prefix / "lib/server.pem", PRIVATE_KEY)
    write_file(prefix / "lib/plugin/.git/config")
    write_file(prefix / "share/tool/database.yml", f"production:\n  password: {SECRET}\n")
    write_file(prefix / "etc/npmrc", f"//example.invalid/:_authToken={SECRET}\n")
    write_file(prefix / "notes")
    prepend_path(prefix / "bin")
    check = (
        f"show {prefix}/share/tool/a/b/data; grep -rho public {prefix}; {build_secret_search(home)}"
    )
    assert run_in_sandbox(project, check) == ["data", "public"]
    write_file(prefix / "share/tool/a/b/.env.local")
    assert run_in_sandbox(project, check) == ["data", "public"]


@pytest.mark.full
@in_plain
def test_environment_variables_do_not_expose_secret_files(project, home, monkeypatch):
    private = home / "private"
    write_file(private / ".env")
    write_file(private / "credentials.toml")
    write_file(private / "deep/notes.txt")
    write_file(private / "shared.py", "print('imported')\n")
    write_file(private / "company.pem", CERTIFICATE + PRIVATE_KEY)
    for name in ("JAVA_HOME", "CARGO_HOME", "GEM_HOME", "PYTHONPATH", "SSL_CERT_DIR", "GOPATH"):
        monkeypatch.setenv(name, str(private))
    for name in ("UV_CACHE_DIR", "LD_LIBRARY_PATH", "CONDA_PREFIX"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("PIP_INDEX_URL", f"https://user:{SECRET}@example.invalid/simple")
    monkeypatch.setenv("MAVEN_OPTS", f"-Xmx1g -Dhttp.proxyPassword={SECRET}")
    check = "python3 -c 'import shared'; grep public $SSL_CERT_DIR/*.pem; echo $MAVEN_OPTS"
    assert run_in_sandbox(project, f"{check}; {build_secret_search(home)}") == [
        "imported",
        "public",
        "-Xmx1g",
    ]


@pytest.mark.full
@in_plain
def test_virtualenv_is_lent_without_credentials_or_unrelated_files(
    empty_project, home, monkeypatch, prepend_path
):
    venv_directory = home / "work"
    write_file(create_virtualenv(venv_directory) / "dependency.py", "print('imported')\n")
    main = empty_project.at(venv_directory / "src").init()
    write_file(main.path / "build/local")
    write_file(venv_directory / "secrets.env")
    write_file(
        venv_directory / "pip.conf",
        f"[global]\nindex-url = https://u:{SECRET}@example.invalid/simple\n",
    )
    append_text(venv_directory / "bin/activate", f"export API_KEY={SECRET}\n")
    append_text(venv_directory / "bin/activate.fish", f"set -gx API_KEY {SECRET}\n")
    main.git("worktree", "add", empty_project.path)
    monkeypatch.setenv("VIRTUAL_ENV", str(venv_directory))
    prepend_path(venv_directory / "bin")
    check = f". {venv_directory}/bin/activate; python -c 'import dependency'"
    check += f"; grep url {venv_directory}/pip.conf"
    assert run_in_sandbox(empty_project, f"{check}; {build_secret_search(home)}") == [
        "imported",
        "index-url = https://example.invalid/simple",
    ]


@pytest.mark.full
@in_plain
def test_wrappers_symlinks_and_invalid_path_entries_are_handled(
    project, home, tmp_path, prepend_path
):
    write_script(home / "real/tool-1.0", "echo tool")
    create_symlink(home / "current", "real")
    create_symlink(home / "dotfiles/bin/tool", home / "current/tool-1.0")
    create_symlink(home / "bin", "dotfiles/bin")
    write_script(home / "elsewhere/inner", "echo inner")
    write_script(
        home / "bin/wrapper", 'test -e ~/keys.sh && . ~/keys.sh\nexec "$HOME/elsewhere/inner"'
    )
    write_file(home / "keys.sh")
    write_file(create_virtualenv(home / "pipx/app") / "app.py", "print('app')\n")
    write_file(home / ".local/bin/app", f"#!{home}/pipx/app/bin/python\nimport app\n", 0o755)
    create_symlink(home / "bin/loop", "loop")
    create_symlink(home / "bin/dangling", "nothing")
    unreadable_directory = tmp_path / "closed"
    unreadable_directory.mkdir(mode=0)
    file = write_file(tmp_path / "file", "")
    prepend_path(
        home / "bin",
        home / ".local/bin",
        unreadable_directory,
        unreadable_directory / "bin",
        file,
        "",
        "relative",
    )
    check = f"tool; wrapper; ~/.local/bin/app; {build_secret_search(home)}"
    assert run_in_sandbox(project, check) == ["tool", "inner", "app"]
    unreadable_directory.rmdir()


@pytest.mark.rootless
@in_plain
def test_tool_state_is_readable_and_writes_do_not_reach_the_host(project, home, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "data"))
    monkeypatch.setenv("GRADLE_USER_HOME", str(home / "gradle"))
    write_file(home / ".config/go/env", f"GOMODCACHE={home}/modules\n")
    sandbox_paths = {
        ".cargo/registry/crate": "~/.cargo/registry/crate",
        ".cache/node/corepack/v1/pnpm": "~/.cache/node/corepack/v1/pnpm",
        ".cache/ms-playwright/chromium/chrome": "~/.cache/ms-playwright/chromium/chrome",
        ".volta/tools/image/node": "~/.volta/tools/image/node",
        ".nvm/versions/node/v22": "~/.nvm/versions/node/v22",
        ".pyenv/versions/3.13/bin/python": "~/.pyenv/versions/3.13/bin/python",
        ".yarn/berry/cache/dep.zip": "~/.yarn/berry/cache/dep.zip",
        ".asdf/installs/ruby/3": "~/.asdf/installs/ruby/3",
        "data/mise/installs/node/22": "~/.local/share/mise/installs/node/22",
        "gradle/caches/modules-2/jar": "$GRADLE_USER_HOME/caches/modules-2/jar",
        "modules/module": f"{home}/modules/module",
    }
    for name in sandbox_paths:
        write_file(home / name, "original\n", 0o755)
    write_file(home / ".cargo/credentials.toml")
    write_file(home / "modules/cache/vcs/0123/config")
    write_file(home / "gradle/gradle.properties", f"org.gradle.parallel=true\nrepoPass={SECRET}\n")
    write_file(home / "data/other/login")
    paths = " ".join(sandbox_paths.values())
    check = (
        f"for path in {paths}; do cat $path; echo changed >$path; done; {build_secret_search(home)}"
    )
    assert run_in_sandbox(project, check) == ["original"] * len(sandbox_paths)
    assert {(home / name).read_text() for name in sandbox_paths} == {"original\n"}


@pytest.mark.full
@in_plain
def test_installations_are_detected_by_directory_layout(project, home, monkeypatch, prepend_path):
    brew = home / "linuxbrew"
    write_script(brew / "Cellar/tool/1/bin/tool", f"cat {brew}/opt/library/data")
    write_file(brew / "Cellar/library/2/data", "brewed\n")
    create_symlink(brew / "opt/library", "../Cellar/library/2")
    create_symlink(brew / "bin/tool", "../Cellar/tool/1/bin/tool")
    write_file(brew / "var/postgres/table")
    kotlin = home / ".sdkman/candidates/kotlin"
    write_script(kotlin / "2/bin/kotlinc", 'cat "$(dirname "$0")/../lib/compiler.jar"')
    write_file(kotlin / "2/lib/compiler.jar", "compiled\n")
    create_symlink(kotlin / "current", "2")
    gems = home / "gems"
    write_script(gems / "bin/mine", 'cat "$GEM_HOME/specifications/mine.gemspec"')
    write_file(gems / "specifications/mine.gemspec", "gem\n")
    write_file(gems / "credentials")
    monkeypatch.setenv("GEM_HOME", str(gems))
    prepend_path(brew / "bin", kotlin / "current/bin", gems / "bin")
    check = f"tool; kotlinc; mine; {build_secret_search(home)}"
    assert run_in_sandbox(project, check) == ["brewed", "compiled", "gem"]


INDEX_SETTINGS = {
    ".npmrc": f"@corp:registry=https://npm.invalid/corp/\n  //npm.invalid/:_authToken={SECRET}\n",
    ".config/pip/pip.conf": f"[global]\n# was {SECRET}\nextra-index-url =\n"
    f"  https://user:{SECRET}@pip.invalid/simple\n  https://open.invalid/simple\n",
    ".config/uv/uv.toml": '[[index]]\nname = "corp"\nurl = "https://uv.invalid/simple"\n',
    ".config/pdm/config.toml": '[pypi.corp]\nurl = "https://pdm.invalid/"\n'
    f'username = "user"\npassword = "{SECRET}"\n',
    ".cargo/config.toml": '[registries.corp]\nindex = "sparse+https://cargo.invalid/"\n'
    f'[env]\nANYTHING = "{SECRET}"\n',
    ".yarnrc.yml": 'npmScopes:\n  corp:\n    npmRegistryServer: "https://yarn.invalid"\n'
    f"    npmAuthToken: {SECRET}\n",
    ".m2/settings.xml": '<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><servers><server>'
    f"<id>corp</id><username>user</username><password>{SECRET}</password></server></servers>"
    "<mirrors><mirror><id>corp</id><url>https://maven.invalid/</url></mirror><mirror><id>no</id>"
    "<url>http://blocked.invalid/</url><blocked>true</blocked></mirror></mirrors></settings>",
    ".config/go/env": "GOPROXY=https://go.invalid,direct\n",
}


@pytest.fixture
def index_settings(home, monkeypatch):
    for name, text in INDEX_SETTINGS.items():
        write_file(home / name, text)
    write_file(home / ".cargo/credentials.toml", f'[registries.corp]\ntoken = "{SECRET}"\n')
    write_file(home / ".netrc", f"machine go.invalid login user password {SECRET}\n", 0o600)
    monkeypatch.setenv("UV_INDEX_CORP_USERNAME", "user")
    monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", SECRET)


@in_plain
def test_index_settings_are_lent_without_tokens(project, home, index_settings):
    hosts = f"cd; cat {' '.join(INDEX_SETTINGS)} | grep -o '[a-z]*[.]invalid'"
    names = ("npm", "pip", "open", "uv", "pdm", "cargo", "yarn", "maven", "blocked", "go")
    assert run_in_sandbox(project, f"{hosts}; {build_secret_search(home)}") == [
        f"{name}.invalid" for name in names
    ]


def test_package_indexes_are_listed_with_authorization_headers(index_settings):
    basic = "Basic " + base64.b64encode(f"user:{SECRET}".encode()).decode()
    headers = {url: header for url, header in find_package_indexes() if ".invalid" in url}
    assert headers == {
        "https://pip.invalid/simple": basic,
        "https://open.invalid/simple": None,
        "https://uv.invalid/simple": basic,
        "https://pdm.invalid/": basic,
        "https://npm.invalid/corp/": f"Bearer {SECRET}",
        "https://npm.invalid/": f"Bearer {SECRET}",
        "https://yarn.invalid": f"Bearer {SECRET}",
        "https://cargo.invalid/": SECRET,
        "https://go.invalid": basic,
        "https://maven.invalid/": basic,
    }


@pytest.mark.full
@in_plain
def test_setup_can_install_into_user_site_packages(project, home):
    (home / ".local/bin").mkdir(parents=True)
    site = '"$(python3 -m site --user-site)"'
    setup = f"--setup=mkdir -p {site} && echo 'print(1)' >{site}/installed.py"
    assert run_in_sandbox(project, "python3 -c 'import installed'", setup) == ["1"]


@in_plain
def test_sandbox_has_a_standard_unix_environment(project):
    checks = [
        'test "$USER $LOGNAME" = "$(id -un) $(id -un)"',
        'test "$(getent passwd $USER | cut -d: -f6)" = "$HOME"',
        "$SHELL -c true",
        "tput cols >/dev/null",
        "getent hosts localhost $(hostname) >/dev/null",
        "getent services http >/dev/null",
        "mktemp >/dev/null",
    ]
    assert run_in_sandbox(project, "; ".join(f"{check}; echo $?" for check in checks)) == ["0"] * 7


def test_toolchain_identity_is_stable_across_shell_sessions(project, home, monkeypatch, programs):
    node = write_script(
        home / ".local/share/fnm/node-versions/v22/installation/bin/node", "echo 22"
    )
    write_script(home / ".vscode-server/bin/abc/bin/remote-cli/code", "")
    path = os.environ["PATH"]

    def compute_identity(shell, *extra_directories, **variables):
        shim = home / f".local/state/fnm_multishells/{shell}"
        create_symlink(shim, node.parents[1])
        monkeypatch.setenv("PATH", ":".join([f"{shim}/bin", path, *map(str, extra_directories)]))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return Toolchain(project.path).compute_fingerprint()

    first_identity = compute_identity(1, TERM="xterm")
    editor = home / ".vscode-server/bin/abc/bin/remote-cli"
    assert (
        compute_identity(2, editor, programs, "/nowhere", TERM="screen", LC_TIME="C")
        == first_identity
    )
    write_script(programs / "new", "")
    assert compute_identity(3) != first_identity


@pytest.mark.full
@in_plain
def test_incomplete_cached_root_filesystem_is_rebuilt(project, home):
    project.run_race(a=RIGHT)
    (passwd_file,) = home.glob(".cache/git-speculate/trees/*/etc/passwd")
    passwd_file.unlink()
    assert run_in_sandbox(project, "getent passwd nobody | cut -d: -f1") == ["nobody"]


@pytest.mark.full
@in_plain
def test_cache_that_cannot_be_overlaid_is_not_lent(project, home, monkeypatch):
    cache = write_file(home / "no,overlay/entry", "cached").parent
    monkeypatch.setenv("GOCACHE", str(cache))
    assert run_in_sandbox(project, "touch $GOCACHE/new; ls $GOCACHE") == ["new"]


@pytest.mark.full
@in_plain
def test_lent_directory_excludes_secret_files_with_a_warning(project, home):
    write_file(home / "model/tokenizer.json", "{}")
    write_file(home / "model/deploy/secrets.sh")
    check = f"test -s ~/model/tokenizer.json && ! grep -r 'DUMM[Y]' ~/model/ && {RIGHT}"
    process = project.run_cli(*project.build_start_arguments("--lend=~/model", a=check))
    assert "without the secrets in deploy/secrets.sh;" in process.stderr


@pytest.mark.full
@in_plain
def test_repository_symlink_targets_are_not_lent(project, home):
    create_symlink(project.path / "env/bin/python", write_script(home / "private/deploy", SECRET))
    project.commit({"env/pyvenv.cfg": ""})
    assert run_in_sandbox(project, build_secret_search(home, "env")) == []


@pytest.fixture
def sanitize_config(home, tmp_path):
    """A function that writes a file in HOME, and returns the copy that a sandbox's HOME gets."""

    def sanitize_config(name, text):
        write_file(home / name, text)
        sandbox_home = tmp_path / "sandbox-home"
        sandbox_home.mkdir()
        toolchain = Toolchain(tmp_path / "project", isolated=False)
        toolchain.populate_home([Mount(sandbox_home, SANDBOX_HOME)])
        return (sandbox_home / name).read_text()

    return sanitize_config


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            ".yarnrc.yml",
            f"npmScopes:\n  corp:\n    {{\n      npmAuthToken: {SECRET},\n"
            "      npmRegistryServer: 'https://yarn.invalid'\n    }\n",
            {"npmScopes": {"corp": {"npmRegistryServer": "https://yarn.invalid"}}},
        ),
        (
            ".condarc",
            f"channels:\n- {{name: corp, password: {SECRET}}}\n- https://c.invalid/t/{SECRET}/main\n"
            "default_channels: []\nssl_verify: false\noffline:\n",
            {"channels": ["https://c.invalid/main"], "default_channels": [], "ssl_verify": False},
        ),
        (
            ".gemrc",
            f"---\n:sources:\n- https://user:{SECRET}@gems.invalid/\n:api_key: {SECRET}\n",
            {":sources": ["https://gems.invalid/"]},
        ),
        (
            ".bundle/config",
            f'BUNDLE_GEMS__INVALID: |\n  {SECRET}\nBUNDLE_JOBS: "4"\n',
            {"BUNDLE_JOBS": "4"},
        ),
    ],
)
def test_yaml_settings_keep_only_allowed_keys(sanitize_config, name, text, expected):
    assert yaml.safe_load(sanitize_config(name, text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"channels: [main\n  {SECRET}\n",
        "channels: !!python/object/apply:os.getcwd []\n",
        "channels: &loop [*loop]\n",
        f"offline: !!bool {SECRET}\n",
        f"channels: !!set {{'https://user:{SECRET}@c.invalid'}}\n",
    ],
)
def test_invalid_or_unsupported_yaml_settings_are_lent_empty(sanitize_config, caplog, text):
    caplog.set_level(logging.DEBUG, "git_speculate")
    assert sanitize_config(".condarc", text) == ""
    assert SECRET not in caplog.text


def test_yaml_settings_are_recognized_under_any_file_name(home, monkeypatch):
    config = write_file(home / "conda", f"{{channels: ['https://user:{SECRET}@c.invalid/main']}}")
    monkeypatch.setenv("CONDARC", str(config))
    assert dict(find_package_indexes())["https://c.invalid/main"].startswith("Basic ")


def test_lent_and_withheld_paths_are_logged(home, tmp_path, caplog):
    secret_file = write_file(home / "model/.env")
    caplog.set_level(logging.DEBUG, "git_speculate")
    assert Toolchain(tmp_path / "project", ["~/model"]).mounts
    assert f"lending {secret_file.parent} copy-on-write" in caplog.text
    assert f"withholding or replacing {secret_file}" in caplog.text
