"""The directories, settings and variables of each language's tools, as data.

A *location spec* lists a tool's search paths in its own order, separated by spaces, as in
`"$CARGO_HOME ~/.cargo"`. The first one whose variable is set applies. Defaults under `~/.cache`,
`~/.config` and `~/.local/share` also follow the XDG variables.

A sandbox gets no tool directory, setting or variable that is not listed here.
"""

from collections.abc import Mapping
from typing import NamedTuple


class ToolDirectory(NamedTuple):
    """A tool's directory, and its lent subpaths: space-separated globs, or "." for all of it."""

    location_spec: str
    programs: str = ""  # read-only
    installs: str = ""  # copy-on-write, and scanned for secrets at any depth
    caches: str = ""  # copy-on-write; only the tool writes them, so only the top level is scanned
    environments: str = ""  # the project's virtualenvs; {name} and {hash} identify the checkout
    withheld: str = ""  # subpaths of the above that record URLs with credentials


class ToolConfigFile(NamedTuple):
    """A tool's configuration file, of which a sandbox gets a copy with only the allowed keys."""

    location_spec: str
    allowed_keys: str  # a regex over dotted keys
    key_to_variable: Mapping[str, str] = frozendict()  # keys that, like a variable, set a directory
    is_yaml: bool = False


class Ecosystem(NamedTuple):
    """One family of tools."""

    name: str
    variable_pattern: str = ""  # a regex of the forwarded variables, besides those in locations
    directories: tuple[ToolDirectory, ...] = ()
    config_files: tuple[ToolConfigFile, ...] = ()
    credential_files: tuple[str, ...] = ()  # location specs; only the gateway uses their tokens
    default_variables: Mapping[str, str] = frozendict()  # set unless the user has set them
    offline_variables: Mapping[str, str] = frozendict()  # set in a sandbox without a network
    manifests: str = ""  # the file names that make a directory of the checkout a project
    project_paths: str = ""  # dependencies next to a manifest, which are lent if git ignores them


class InstallationKind(NamedTuple):
    """A kind of installation prefix: the glob that identifies it, and what its programs need."""

    marker_glob: str
    component_globs: str


# The system's package manager owns these. Only /usr/local is scanned for secrets.
SYSTEM_DIRECTORIES = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/etc/alternatives", "/nix/store"),
)
# Variables that name an installation, whose `bin` need not be on PATH.
INSTALLATION_VARIABLES = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME"),
    *("GOROOT", "GEM_PATH", "ASDF_DIR", "CMAKE_PREFIX_PATH"),
)
# Variables that name a program.
PROGRAM_VARIABLES = (
    *("CC", "CXX", "FC", "AR", "LD", "RUSTC_WRAPPER", "CONDA_EXE", "MAMBA_EXE", "UV_PYTHON"),
    *("CHROME_BIN", "PUPPETEER_EXECUTABLE_PATH"),
)
# Variables that list library directories.
LIBRARY_VARIABLES = (
    *("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
    *("PKG_CONFIG_PATH", "PYTHONPATH", "NODE_PATH", "RUBYLIB", "PERL5LIB", "CLASSPATH"),
)

DEFAULT_COMPONENT_GLOBS = "bin sbin lib lib32 lib64 libexec include share man *-linux-*"
_CONDA_GLOBS = "conda-meta condabin compiler_compat envs shell ssl go opt etc/profile.d"
_HOMEBREW_GLOBS = "Cellar Caskroom Homebrew opt etc/ca-certificates etc/openssl*"
ENVIRONMENT_KINDS = (
    InstallationKind("pyvenv.cfg", "bin lib lib64 include share pyvenv.cfg .tox-info.json"),
    InstallationKind("conda-meta", f"{DEFAULT_COMPONENT_GLOBS} {_CONDA_GLOBS}"),
)
INSTALLATION_KINDS = (
    *ENVIRONMENT_KINDS,
    InstallationKind("Cellar", f"{DEFAULT_COMPONENT_GLOBS} {_HOMEBREW_GLOBS}"),
    InstallationKind("pkg/tool", "api bin doc lib misc pkg src test go.env VERSION"),  # Go
    InstallationKind("lib/jvm.cfg", "bin conf include jmods legal lib man release"),  # a JDK
    InstallationKind("jre/lib", "bin include jre lib man release"),  # a JDK up to version 8
    InstallationKind("bin/m2.conf", "bin boot conf lib"),  # Maven
    InstallationKind("lib/*.jar", "bin lib"),  # Gradle, Kotlin, Ant and similar tools
    InstallationKind(
        "specifications", "bin build_info bundler extensions gems plugins specifications"
    ),
)

_PIP_KEYS = (
    r"(extra[-_])?index[-_]url|no[-_]index|find[-_]links|trusted[-_]host|cert|timeout|retries|pre"
    r"|(no|only|prefer)[-_]binary|break[-_]system[-_]packages|disable[-_]pip[-_]version[-_]check"
)
_NPM_KEYS = (
    r"(@[\w.-]+:)?registry|replace-registry-host|strict-ssl|cafile|(prefer-)?offline|fetch-[\w-]+"
    r"|ignore-scripts|legacy-peer-deps|engine-strict|save-(exact|prefix)|audit|fund|update-notifier"
    r"|node-linker|shamefully-hoist|auto-install-peers|(min|minimum)-release-age"
    r"|cache|store-dir|cache-dir"
)
_CONDA_KEYS = (
    r"(default_)?channels|channel_(alias|priority)|custom_(multi)?channels(\..+)?"
    r"|ssl_verify|offline|solver"
)
MAVEN_KEYS = (
    r"localRepository|offline|(pluginGroups|activeProfiles)\..+"
    r"|mirrors\..+\.(id|name|url|mirrorOf|blocked)"
    r"|profiles\.[^.]+\.(id|activation\..+|(pluginR|r)epositories\..+)"
)
BUNDLER_KEYS = r"BUNDLE_(MIRROR__.+|PATH|JOBS|WITH|WITHOUT|FROZEN|DEPLOYMENT|BUILD__\w+)"
_UV_KEYS = (
    r"(pip\.)?((extra-)?index-url|index-strategy|find-links|no-index)"
    r"|index\..+\.(name|url|default|explicit|format)|offline|native-tls|cache-dir|exclude-newer"
    r"|python-(preference|downloads|install-mirror)|allow-insecure-host|resolution|prerelease"
)
_CARGO_KEYS = (
    r"registries\..+\.(index|protocol)|registry\.default|source\..+\.(registry|replace-with)"
    r"|net\.(offline|retry)|http\.(cainfo|timeout|multiplexing)|(alias|profile|resolver)\..+"
    r"|build\.(jobs|rustflags|rustc-wrapper|target|incremental)"
    r"|target\..+\.(linker|runner|rustflags)"
)
_GO_VARIABLES = (
    r"GO(ROOT|FLAGS|PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB|INSECURE|TOOLCHAIN|OS|ARCH|AMD64"
    r"|EXPERIMENT|DEBUG|111MODULE|PATH|MODCACHE|CACHE)|CGO_(ENABLED|\w+FLAGS)"
)
_NPM_VARIABLES = frozendict({"cache": "npm_config_cache", "store-dir": "npm_config_store_dir"})
_ALL_KEYS = r".*"
# The configuration files that an installation or a virtualenv can contain.
ALLOWED_KEYS_BY_FILE_NAME = frozendict(
    {"pip.conf": _PIP_KEYS, "npmrc": _NPM_KEYS, ".npmrc": _NPM_KEYS, ".condarc": _CONDA_KEYS}
)

PNPM_STORE_LOCATION = (
    "$pnpm_config_store_dir $npm_config_store_dir $PNPM_HOME/store ~/.local/share/pnpm/store"
)
PNPM_CONFIG_LOCATION = "~/.config/pnpm/rc"

ECOSYSTEMS = (
    Ecosystem(
        "Python",
        variable_pattern=r"PYTHON(HASHSEED|WARNINGS|UTF8|IOENCODING|NOUSERSITE|SAFEPATH)"
        r"|VIRTUAL_ENV|PYTEST_(ADDOPTS|PLUGINS)|PYENV_VERSION|TOXENV"
        r"|PIP_((EXTRA_)?INDEX_URL|NO_INDEX|FIND_LINKS|TRUSTED_HOST|(DEFAULT_)?TIMEOUT"
        r"|BREAK_SYSTEM_PACKAGES|DISABLE_PIP_VERSION_CHECK)",
        directories=(
            ToolDirectory("$PYTHONUSERBASE ~/.local", installs="lib/python*"),
            ToolDirectory("$PIP_CACHE_DIR ~/.cache/pip", caches="."),
            ToolDirectory(
                "$PYENV_ROOT ~/.pyenv",
                programs="bin libexec plugins pyenv.d version",
                installs="shims versions",
            ),
            ToolDirectory(
                "$WORKON_HOME ~/.local/share/virtualenvs", environments="{name}-????????"
            ),
        ),
        config_files=(
            ToolConfigFile("/etc/pip.conf", _PIP_KEYS),
            ToolConfigFile("/etc/xdg/pip/pip.conf", _PIP_KEYS),
            ToolConfigFile("/usr/pip.conf", _PIP_KEYS),
            ToolConfigFile("~/.pip/pip.conf", _PIP_KEYS),
            ToolConfigFile("~/.config/pip/pip.conf", _PIP_KEYS),
            ToolConfigFile("$PIP_CONFIG_FILE", _PIP_KEYS),
        ),
        credential_files=("~/.pypirc",),
        manifests="pyproject.toml setup.py requirements.txt Pipfile tox.ini",
        # A virtualenv or conda environment is detected under any name.
        project_paths=".tox .nox __pypackages__ .pdm-python .python-version .pixi/envs"
        " uv.lock poetry.lock pdm.lock",
    ),
    Ecosystem(
        "uv",
        variable_pattern=r"UV_((DEFAULT_)?INDEX|(EXTRA_)?INDEX_URL|INDEX_STRATEGY|FIND_LINKS"
        r"|OFFLINE|FROZEN|LOCKED|NO_SYNC|NATIVE_TLS|EXCLUDE_NEWER|PROJECT_ENVIRONMENT"
        r"|PYTHON(_PREFERENCE|_DOWNLOADS|_INSTALL_MIRROR)?)",
        directories=(
            ToolDirectory("$UV_CACHE_DIR ~/.cache/uv", caches="."),
            ToolDirectory("$UV_PYTHON_INSTALL_DIR ~/.local/share/uv/python", installs="."),
            ToolDirectory("$UV_TOOL_DIR ~/.local/share/uv/tools", installs="."),
            ToolDirectory("$UV_PROJECT_ENVIRONMENT", environments="."),
            ToolDirectory("~/.config/uv", programs=".python-version"),
        ),
        config_files=(
            ToolConfigFile("/etc/uv/uv.toml", _UV_KEYS),
            ToolConfigFile(
                "$UV_CONFIG_FILE ~/.config/uv/uv.toml", _UV_KEYS, {"cache-dir": "UV_CACHE_DIR"}
            ),
        ),
        # The cache and the workspace are separate mounts, which a hard link cannot cross.
        default_variables={"UV_LINK_MODE": "copy"},
        # Otherwise uv revalidates its cache against the index.
        offline_variables={"UV_OFFLINE": "1"},
    ),
    Ecosystem(
        "Poetry",
        variable_pattern=r"POETRY_(VIRTUALENVS_(CREATE|IN_PROJECT)|REPOSITORIES_\w+_URL)",
        directories=(
            ToolDirectory("$POETRY_CACHE_DIR ~/.cache/pypoetry", caches="artifacts cache"),
            ToolDirectory(
                "$POETRY_VIRTUALENVS_PATH $POETRY_CACHE_DIR/virtualenvs"
                " ~/.cache/pypoetry/virtualenvs",
                programs="envs.toml",
                environments="*-{hash}-py*",
            ),
            ToolDirectory("$POETRY_HOME ~/.local/share/pypoetry", installs="python"),
        ),
        config_files=(
            ToolConfigFile(
                "$POETRY_CONFIG_DIR/config.toml ~/.config/pypoetry/config.toml",
                r"(virtualenvs|installer|solver)\..+|repositories\..+\.url|cache-dir",
                {"cache-dir": "POETRY_CACHE_DIR", "virtualenvs.path": "POETRY_VIRTUALENVS_PATH"},
            ),
        ),
        credential_files=("$POETRY_CONFIG_DIR/auth.toml ~/.config/pypoetry/auth.toml",),
    ),
    Ecosystem(
        "PDM",
        variable_pattern=r"PDM_(PYPI_URL|USE_VENV|VENV_IN_PROJECT|CHECK_UPDATE)",
        directories=(
            ToolDirectory("$PDM_CACHE_DIR ~/.cache/pdm", caches="."),
            ToolDirectory(
                "~/.local/share/pdm", installs="python", environments="venvs/{name}-????????-*"
            ),
        ),
        config_files=(
            ToolConfigFile(
                "$PDM_CONFIG_FILE ~/.config/pdm/config.toml",
                r"pypi\.(.+\.)?(url|verify_ssl|type)|(install|strategy)\..+|use_uv|check_update"
                r"|venv\.(backend|in_project|with_pip)|python\.use_(venv|pyenv)",
            ),
        ),
    ),
    Ecosystem(
        "Hatch",
        directories=(
            ToolDirectory(
                "$HATCH_DATA_DIR ~/.local/share/hatch",
                installs="pythons env/virtual/.pythons",
                environments="env/virtual/*/{hash}/* env/.internal/*/{hash}* env/.internal/*",
            ),
        ),
    ),
    Ecosystem(
        "conda",
        variable_pattern=r"CONDA_(PREFIX|DEFAULT_ENV|EXE|PYTHON_EXE|BUILD_SYSROOT)|MAMBA_EXE",
        directories=(
            ToolDirectory("~/.conda", installs="envs"),
            ToolDirectory("$MAMBA_ROOT_PREFIX ~/micromamba", installs="envs"),
            ToolDirectory("~/.local/share/mamba", installs="envs"),
        ),
        config_files=(ToolConfigFile("$CONDARC ~/.condarc", _CONDA_KEYS, is_yaml=True),),
    ),
    Ecosystem(
        "Node",
        variable_pattern=r"NODE_(ENV|OPTIONS)|(?i:npm_config_(registry|offline|prefer_offline))"
        r"|COREPACK_(ENABLE_\w+|NPM_REGISTRY|INTEGRITY_KEYS|DEFAULT_TO_LATEST)|NODENV_VERSION",
        directories=(
            ToolDirectory(
                "$npm_config_cache $NPM_CONFIG_CACHE ~/.npm", caches="_cacache _npx _prebuilds"
            ),
            ToolDirectory("$COREPACK_HOME ~/.cache/node/corepack", installs="."),
            ToolDirectory("~/.cache/node-gyp", caches="."),
            ToolDirectory("$NVM_DIR ~/.nvm", programs="nvm.sh nvm-exec alias", installs="versions"),
            ToolDirectory(
                "$FNM_DIR ~/.local/share/fnm", programs="aliases", installs="node-versions"
            ),
            ToolDirectory("$VOLTA_HOME ~/.volta", programs="bin layout.v*", installs="tools"),
            ToolDirectory(
                "$NODENV_ROOT ~/.nodenv",
                programs="bin libexec plugins nodenv.d version",
                installs="shims versions",
            ),
        ),
        config_files=(
            ToolConfigFile("/etc/npmrc", _NPM_KEYS),
            ToolConfigFile("/usr/etc/npmrc", _NPM_KEYS),
            ToolConfigFile(
                "$npm_config_userconfig $NPM_CONFIG_USERCONFIG ~/.npmrc", _NPM_KEYS, _NPM_VARIABLES
            ),
        ),
        offline_variables={"npm_config_prefer_offline": "true", "npm_config_audit": "false"},
        manifests="package.json",
        project_paths="node_modules .npmrc .nvmrc .node-version package-lock.json .pnp.cjs"
        " .pnp.loader.mjs .yarn/cache .yarn/unplugged .yarn/install-state.gz",
    ),
    Ecosystem(
        "pnpm",
        directories=(
            ToolDirectory(PNPM_STORE_LOCATION, caches="."),
            ToolDirectory("$PNPM_HOME ~/.local/share/pnpm", installs="global .tools nodejs"),
            ToolDirectory("~/.cache/pnpm", caches="."),
        ),
        config_files=(ToolConfigFile(PNPM_CONFIG_LOCATION, _NPM_KEYS, _NPM_VARIABLES),),
    ),
    Ecosystem(
        "Yarn",
        variable_pattern=r"YARN_(REGISTRY|NPM_REGISTRY_SERVER)"
        r"|YARN_ENABLE_(GLOBAL_CACHE|NETWORK|TELEMETRY)",
        directories=(
            ToolDirectory("$YARN_CACHE_FOLDER ~/.cache/yarn", caches="."),
            ToolDirectory("$YARN_GLOBAL_FOLDER ~/.yarn/berry", caches="cache index metadata"),
        ),
        config_files=(
            ToolConfigFile("~/.yarnrc", _NPM_KEYS),
            ToolConfigFile(
                "~/.yarnrc.yml",
                r"npmRegistryServer|npmScopes(\.[^.]+(\.npmRegistryServer)?)?|nodeLinker"
                r"|enable(GlobalCache|Telemetry|Scripts)|unsafeHttpWhitelist",
                is_yaml=True,
            ),
        ),
    ),
    Ecosystem(
        "Bun",
        variable_pattern=r"BUN_CONFIG_REGISTRY",
        directories=(
            ToolDirectory(
                "$BUN_INSTALL_CACHE_DIR $BUN_INSTALL/install/cache ~/.bun/install/cache", caches="."
            ),
        ),
        config_files=(
            ToolConfigFile(
                "~/.bunfig.toml", r"install\.((registry|scopes\.[^.]+)(\.url)?|exact|linker)"
            ),
        ),
    ),
    Ecosystem(
        "Rust",
        variable_pattern=r"RUSTUP_(TOOLCHAIN|AUTO_INSTALL)|RUST(DOC)?FLAGS|RUSTC_WRAPPER"
        r"|RUST_(BACKTRACE|MIN_STACK)|CARGO_(NET_OFFLINE|INCREMENTAL|BUILD_JOBS|REGISTRIES_\w+_INDEX)",
        directories=(
            ToolDirectory("$RUSTUP_HOME ~/.rustup", installs="toolchains"),
            ToolDirectory("$CARGO_HOME ~/.cargo", caches="registry git"),
        ),
        config_files=(
            ToolConfigFile("$RUSTUP_HOME/settings.toml ~/.rustup/settings.toml", _ALL_KEYS),
            ToolConfigFile("$CARGO_HOME/config.toml ~/.cargo/config.toml", _CARGO_KEYS),
            ToolConfigFile("$CARGO_HOME/config ~/.cargo/config", _CARGO_KEYS),
        ),
        credential_files=("$CARGO_HOME/credentials.toml ~/.cargo/credentials.toml",),
        offline_variables={"CARGO_NET_OFFLINE": "true"},
        manifests="Cargo.toml",
        project_paths="Cargo.lock",
    ),
    Ecosystem(
        "Go",
        variable_pattern=_GO_VARIABLES,
        directories=(
            ToolDirectory(
                "$GOMODCACHE $GOPATH/pkg/mod ~/go/pkg/mod", caches=".", withheld="cache/vcs"
            ),
            ToolDirectory("$GOCACHE ~/.cache/go-build", caches="."),
        ),
        config_files=(
            ToolConfigFile(
                "$GOENV ~/.config/go/env",
                _GO_VARIABLES,
                {name: name for name in ("GOPATH", "GOMODCACHE", "GOCACHE")},
            ),
        ),
        manifests="go.mod",
        project_paths="vendor",
    ),
    Ecosystem(
        "Java",
        variable_pattern=r"(JAVA|MAVEN|M2|GRADLE)_HOME|(JAVA|MAVEN|GRADLE)_OPTS|MAVEN_ARGS"
        r"|JAVA_TOOL_OPTIONS",
        directories=(
            ToolDirectory("$MAVEN_REPOSITORY ~/.m2/repository", caches="."),
            ToolDirectory("$MAVEN_USER_HOME ~/.m2", caches="wrapper"),
            # Gradle's other caches record the inputs of builds, including their properties.
            ToolDirectory("$GRADLE_USER_HOME ~/.gradle", caches="caches/modules-2 wrapper jdks"),
            ToolDirectory("$SDKMAN_DIR ~/.sdkman", programs="candidates"),
        ),
        config_files=(
            ToolConfigFile("/etc/maven/settings.xml", MAVEN_KEYS),
            ToolConfigFile(
                "~/.m2/settings.xml", MAVEN_KEYS, {"localRepository": "MAVEN_REPOSITORY"}
            ),
            ToolConfigFile("~/.m2/toolchains.xml", _ALL_KEYS),
            ToolConfigFile(
                "$GRADLE_USER_HOME/gradle.properties ~/.gradle/gradle.properties",
                r"org\.gradle\.(jvmargs|parallel|caching|daemon|workers\.max|java\..+)",
            ),
        ),
        credential_files=("~/.m2/settings-security.xml",),
    ),
    Ecosystem(
        "Ruby",
        variable_pattern=r"GEM_PATH|RUBYOPT|RBENV_VERSION|BUNDLE_(PATH|WITH|WITHOUT|FROZEN|GEMFILE)",
        directories=(
            ToolDirectory("$GEM_HOME", environments="."),
            ToolDirectory("$BUNDLE_PATH", installs="ruby"),
            ToolDirectory("~/.gem", installs="ruby"),
            ToolDirectory("~/.local/share/gem", installs="ruby"),
            ToolDirectory("/var/lib/gems", programs="."),
            ToolDirectory(
                "$RBENV_ROOT ~/.rbenv",
                programs="bin libexec plugins rbenv.d version",
                installs="shims versions",
            ),
        ),
        config_files=(
            ToolConfigFile("~/.gemrc", r":?(sources|gem|install|update)", is_yaml=True),
            ToolConfigFile(
                "$BUNDLE_USER_CONFIG ~/.bundle/config",
                BUNDLER_KEYS,
                {"BUNDLE_PATH": "BUNDLE_PATH"},
                is_yaml=True,
            ),
        ),
        credential_files=("~/.gem/credentials",),
        manifests="Gemfile",
        project_paths="vendor/bundle .bundle/config Gemfile.lock .ruby-version",
    ),
    Ecosystem(
        "C and C++",
        variable_pattern=r"CC|CXX|FC|AR|LD|(C|CXX|CPP|LD)FLAGS|CCACHE_(BASEDIR|SLOPPINESS|DISABLE)"
        r"|CMAKE_(GENERATOR|BUILD_TYPE|BUILD_PARALLEL_LEVEL|\w+_COMPILER_LAUNCHER)"
        r"|NIX_(CC|BINTOOLS|CFLAGS|LDFLAGS|HARDENING)\w*",
        directories=(
            ToolDirectory("$CCACHE_DIR ~/.cache/ccache", caches="."),
            ToolDirectory("~/.ccache", caches="."),
        ),
        config_files=(
            ToolConfigFile(
                "$CCACHE_CONFIGPATH ~/.config/ccache/ccache.conf",
                r"cache_dir|base_dir|max_size|sloppiness|compiler_check|hash_dir|compression",
                {"cache_dir": "CCACHE_DIR"},
            ),
        ),
    ),
    Ecosystem(
        "mise",
        variable_pattern=r"MISE_(ENV|OFFLINE|\w+_VERSION)",
        directories=(
            ToolDirectory(
                "$MISE_DATA_DIR ~/.local/share/mise", programs="plugins", installs="installs shims"
            ),
        ),
        config_files=(
            ToolConfigFile(
                "$MISE_GLOBAL_CONFIG_FILE $MISE_CONFIG_DIR/config.toml ~/.config/mise/config.toml",
                r"(tools|alias|tool_alias|plugins)\..+|settings\.(idiomatic|legacy|experimental).*",
            ),
        ),
        # A sandbox runs the project's code in any case, and mise would distrust a project
        # configuration that a candidate has edited.
        default_variables={"MISE_TRUSTED_CONFIG_PATHS": "{checkout}"},
    ),
    Ecosystem(
        "asdf",
        variable_pattern=r"ASDF_(DIR|\w+_VERSION)",
        directories=(
            ToolDirectory(
                "$ASDF_DATA_DIR ~/.asdf",
                programs="asdf.sh bin lib defaults version.txt plugins",
                installs="installs shims",
            ),
        ),
        config_files=(
            ToolConfigFile("~/.tool-versions", _ALL_KEYS),
            ToolConfigFile("$ASDF_CONFIG_FILE ~/.asdfrc", r"legacy_version_file"),
        ),
        project_paths=".tool-versions",
    ),
    Ecosystem("PHP", manifests="composer.json", project_paths="vendor composer.lock"),
    Ecosystem("Homebrew", variable_pattern=r"HOMEBREW_(PREFIX|CELLAR|REPOSITORY)"),
    Ecosystem("Nix", variable_pattern=r"IN_NIX_SHELL|LOCALE_ARCHIVE|NIX_LD(_LIBRARY_PATH)?"),
    Ecosystem(
        "Test tools",
        variable_pattern=r"CHROME_BIN|PUPPETEER_EXECUTABLE_PATH|QT_QPA_PLATFORM|MPLBACKEND",
        directories=(
            ToolDirectory("$PLAYWRIGHT_BROWSERS_PATH ~/.cache/ms-playwright", caches="."),
            ToolDirectory("$CYPRESS_CACHE_FOLDER ~/.cache/Cypress", caches="."),
            ToolDirectory("$PUPPETEER_CACHE_DIR ~/.cache/puppeteer", caches="."),
            ToolDirectory("$SE_CACHE_PATH ~/.cache/selenium", caches="."),
            ToolDirectory("$PRE_COMMIT_HOME ~/.cache/pre-commit", caches="."),
            ToolDirectory("~/.cache/electron", caches="."),
            ToolDirectory("~/.cache/prisma", caches="."),
            ToolDirectory("~/.cache/mongodb-binaries", caches="."),
        ),
    ),
)
