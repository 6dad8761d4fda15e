"""Acquiring a race's base: from the cache, or by checking out the baseline and running `setup`."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from git_speculate.repo.clone import Submodule, find_submodules
from git_speculate.repo.ignored_files import is_resolved_outside_checkout
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import has_no_symlink_parent, remove_path
from git_speculate.util.mounts import Mount
from git_speculate.util.text import format_list
from git_speculate.workspaces.base import MANIFEST_VERSION, Base, BaseManifest, read_boot_id
from git_speculate.workspaces.base_cache import acquire_cached_base
from git_speculate.workspaces.protocol import SandboxShell, WorkspaceRole
from git_speculate.workspaces.workspace_sandbox import WorkspaceConfig, WorkspaceSandbox

# The git settings that change the bytes that a checkout writes.
_CHECKOUT_CONFIG_KEYS = "core.autocrlf core.eol core.symlinks core.attributesfile filter.lfs.smudge"


def get_base_cache_prefix(repo: Repository) -> str:
    """Return the prefix of the directory names of `repo`'s cached bases."""
    return _compute_short_digest(str(repo.root))


def acquire_base(
    config: WorkspaceConfig,
    run_setup: Callable[[SandboxShell], None],
    check_cancelled: Callable[[], None],
    emit_message: Callable[[str], None],
) -> Base:
    """Lock and return the base for `config`. Call `run_setup` unless its result is cached."""
    submodules = find_submodules(config.repo, config.baseline)
    if empty_paths := [submodule.path for submodule in submodules if not submodule.git_dir]:
        hint = "run `git submodule update --init --recursive`"
        emit_message(f"submodules left empty: {format_list(empty_paths)}; {hint}")
    if config.included_paths:
        emit_message(f"copying in from .worktreeinclude: {format_list(config.included_paths, 20)}")
    for warning in config.lender.collect_warnings(config.mounts):
        emit_message(warning)
    manifest = _build_manifest(config, submodules)

    def add_untracked_files(base: Base) -> bool:
        config.lender.copy_into_base(base)
        _copy_included_files(config, base)
        if config.options.setup:
            with config.lender.relocate_to_base(base):
                _run_setup_in_sandbox(config, base, run_setup)
        return bool(config.options.setup or config.included_paths)

    def build_base(base: Base) -> None:
        base.update_cache_entry(config.repo, manifest, submodules, add_untracked_files)

    max_cache_bytes = config.options.parsed.cache_limit
    return acquire_cached_base(manifest, max_cache_bytes, build_base, check_cancelled)


def _build_manifest(config: WorkspaceConfig, submodules: list[Submodule]) -> BaseManifest:
    repo = config.repo
    tree = repo.resolve_tree(config.baseline)
    checkout_settings = [repo.config.get(key) for key in _CHECKOUT_CONFIG_KEYS.split()]
    if (attributes_path := repo.common_dir / "info/attributes").is_file():
        checkout_settings.append(_compute_file_digest(attributes_path))
    family = _compute_short_digest((config.options.setup, checkout_settings))
    included_files = [
        (path, _compute_file_digest(_resolve_included_source(repo, path)))
        for path in config.included_paths
    ]
    lent_files = config.lender.compute_fingerprint()
    setup_inputs = _collect_setup_inputs(config, tree)
    return BaseManifest(
        version=MANIFEST_VERSION,
        family=f"{get_base_cache_prefix(repo)}-{family}-",
        recipe=_compute_short_digest((submodules, included_files, lent_files, setup_inputs)),
        tree=tree,
        boot=read_boot_id(),
        lent=config.lender.lent_paths,
        submodules=[submodule.path for submodule in submodules],
    )


def _collect_setup_inputs(config: WorkspaceConfig, tree: str) -> object:
    """Return everything that the result of `setup` depends on, except its command."""
    if not config.options.setup:
        return None
    identity = config.platform.identity()
    sandbox = (config.provider_name, identity, config.options.network, config.env, config.mounts)
    if (globs := config.options.parsed.setup_inputs) is None:
        return tree, sandbox
    records = config.repo.git.read_records("ls-tree", "-r", "-z", tree)
    inputs = [record for record in records if globs.matches_path(record.partition("\t")[2])]
    if globs.patterns and not inputs:
        message = f"setup_inputs ({format_list(globs.patterns)}) match no tracked file"
        raise SpeculateError("config", f"{message}; correct them")
    return inputs, sandbox


def _copy_included_files(config: WorkspaceConfig, base: Base) -> None:
    for path in config.included_paths:
        target = base.tree_directory / path
        if path not in base.tracked_paths and has_no_symlink_parent(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # a lent file can be a hard link to the user's file
            shutil.copy2(_resolve_included_source(config.repo, path), target, follow_symlinks=False)


def _resolve_included_source(repo: Repository, path: str) -> Path:
    """Return the file to copy for `path`, resolving a symlink that would dangle in a workspace."""
    source = repo.root / path
    is_external = is_resolved_outside_checkout(repo, path) and source.is_file()
    return source.resolve() if is_external else source


def _run_setup_in_sandbox(
    config: WorkspaceConfig, base: Base, run_setup: Callable[[SandboxShell], None]
) -> None:
    """Call `run_setup` with the only sandbox that can write to `base`."""
    sandbox = WorkspaceSandbox(config, base, WorkspaceRole("setup", "setup"), "_setup")
    relocations = {} if config.platform.workdir else {config.repo.root: base.tree_directory}
    try:
        tree_mount = Mount(base.tree_directory, "", writable=True)
        home_mount = Mount(base.home_directory, "", writable=True)
        sandbox.configure_mounts(tree_mount, home_mount, relocations)
        run_setup(sandbox)
    finally:
        if is_closed := sandbox.close():
            remove_path(sandbox.scratch_directory)
    if not is_closed:
        message = f"setup's sandbox {sandbox.name} did not close; raise --cleanup-timeout"
        raise SpeculateError("sandbox", message)
    remove_path(base.tree_directory / ".git")
    remove_path(base.overlay_work_directory)


def _compute_file_digest(path: Path) -> str:
    if path.is_symlink():
        return str(path.readlink())
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_short_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
