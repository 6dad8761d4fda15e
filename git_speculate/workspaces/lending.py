"""Lending the user's installed dependencies to workspaces.

Dependencies in the checkout are copied into the base. Those outside it are the platform's
copy-on-write mounts, which discard all writes. Candidates need what `setup` downloads into those
caches, so its writes are stored in the base, and are an overlay layer of every later sandbox.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from git_speculate.config.options import Options
from git_speculate.repo.repository import Repository
from git_speculate.sandboxes.protocol import Platform
from git_speculate.toolchains.checkout import (
    HostCheckout,
    format_unreachable_warning,
    is_in_directory,
    resolve_lent_path,
)
from git_speculate.toolchains.directory_cache import ensure_cache_directory
from git_speculate.toolchains.ecosystems import ECOSYSTEMS
from git_speculate.toolchains.mount_layout import MountLayout
from git_speculate.util.files import is_under_any_prefix, rewrite_embedded_paths
from git_speculate.util.logs import get_logger
from git_speculate.util.mounts import Mount, can_be_overlay_layer, is_overlay_supported
from git_speculate.workspaces.base import Base
from git_speculate.workspaces.dependencies import (
    LentDependency,
    find_installed_dependencies,
    iter_external_path_dependencies,
    list_explicit_dependencies,
)

logger = get_logger(__name__)


class DependencyLender:
    """The dependencies of one race. Workspaces can write to them; the user's files never change."""

    def __init__(
        self, repo: Repository, options: Options, platform: Platform, baseline: str
    ) -> None:
        self._repo = repo
        self._options = options
        self._platform = platform
        self._baseline = baseline
        self._checkout = HostCheckout(repo.root)

    @cached_property
    def lent_paths(self) -> list[str]:
        """The lent paths in the checkout, relative to its root."""
        return [dependency.path for dependency in self._dependencies]

    @property
    def lent_directories(self) -> list[Path]:
        """The lent directories that are reported to the user."""
        paths = [self._repo.root / path for path in self.lent_paths]
        return [*filter(Path.is_dir, paths), *self._list_external_virtualenvs()]

    @cached_property
    def offline_variables(self) -> dict[str, str]:
        """The variables that make tools use only their lent caches, if there is no network."""
        is_offline = self._platform.host_tools and self._options.sandbox.network == "none"
        return {**ecosystem.offline_variables for ecosystem in ECOSYSTEMS} if is_offline else {}

    def compute_fingerprint(self) -> list[tuple[str, str]]:
        """Return a value that changes whenever the result of `copy_into_base` would."""
        return [
            (dependency.path, dependency.compute_fingerprint(use_hard_links=self._uses_hard_links))
            for dependency in self._dependencies
        ]

    def copy_into_base(self, base: Base) -> None:
        for dependency in self._dependencies:
            dependency.copy_to(base.tree_directory, use_hard_links=self._uses_hard_links)

    def collect_warnings(self, user_mounts: list[Mount]) -> list[str]:
        """Return how a sandbox with `user_mounts`, from --mount, differs from the user's shell."""
        return [*self._iter_non_editable_warnings(), *self._list_unreachable_warnings(user_mounts)]

    def build_mounts(self, base: Base, scratch_directory: Path, *, for_setup: bool) -> list[Mount]:
        """Return the mounts that add to or replace the platform's, for one sandbox."""
        if not self._platform.host_tools:
            return self._explicit_mounts
        mounts = self._platform.mounts
        overlays = []
        if for_setup:
            layers = [mount for mount in mounts if _is_copy_on_write(mount)]
            if layers and all(map(is_overlay_supported, (self._repo.root, base.directory))):
                roots = (base.cache_changes_directory, base.overlay_work_directory)
                overlays = [_create_overlay_mount(mount, *roots) for mount in layers]
        elif self._options.setup:
            roots = (scratch_directory / "lent", scratch_directory / "lent-work")
            for mount in mounts:
                changes = base.cache_changes_directory / _hash_mount_target(mount)
                if changes.is_dir() and any(changes.iterdir()):
                    overlays.append(_create_overlay_mount(mount, *roots, changes))
        return _add_nested_mounts(overlays, mounts) if overlays else []

    @contextmanager
    def relocate_to_base(self, base: Base) -> Iterator[None]:
        """Without mounts, rewrite the lent paths so that `.venv/bin/pip` installs into `base`."""
        paths = [] if self._platform.workdir else self.lent_paths
        copies = [base.tree_directory / path for path in paths]
        rewrite_embedded_paths(copies, {self._repo.root: base.tree_directory})
        yield
        rewrite_embedded_paths(copies, {base.tree_directory: self._repo.root})

    def relocate_to_workspace(self, directory: Path, scratch_directory: Path) -> dict[Path, Path]:
        """Make the dependencies work in `directory` without mounts. Return {old path: new path}."""
        relocations = {}
        for virtualenv in self._list_external_virtualenvs():
            relocations[virtualenv] = scratch_directory / "venv"
            dependency = LentDependency(self._checkout, "venv", source=virtualenv)
            dependency.copy_to(scratch_directory, use_hard_links=False)
        copies = [*relocations.values(), *(directory / path for path in self.lent_paths)]
        relocations[self._repo.root] = directory
        rewrite_embedded_paths(copies, relocations)
        return relocations

    @cached_property
    def _dependencies(self) -> list[LentDependency]:
        explicit = set(list_explicit_dependencies(self._repo, self._options.sandbox.lend))
        # Only a sandbox with the host's programs can run what was installed on the host.
        detected = find_installed_dependencies(self._repo) if self._platform.host_tools else []
        paths = explicit | {path for path in detected if not is_under_any_prefix(path, explicit)}
        if paths:  # the checkout can ignore a path that the baseline tracks
            git = self._repo.git.with_env(GIT_LITERAL_PATHSPECS="1")
            tracked = git.read_records("ls-tree", "-z", "--name-only", self._baseline, "--", *paths)
            paths -= set(tracked)
        logger.debug("lending from the checkout: %s", sorted(paths))
        return [
            LentDependency(self._checkout, path, is_explicit=path in explicit)
            for path in sorted(paths)
        ]

    @cached_property
    def _uses_hard_links(self) -> bool:
        """Whether the base gets hard links to the user's files. Only `setup` writes to a base."""
        cache_device = ensure_cache_directory("bases").stat().st_dev
        return not self._options.setup and self._repo.root.stat().st_dev == cache_device

    @cached_property
    def _explicit_mounts(self) -> list[Mount]:
        """The mounts for --lend, on a platform that has its own programs and lends nothing."""
        if not self._options.sandbox.lend:
            return []
        layout = MountLayout(self._checkout)
        file_mounts = []
        for configured_path in self._options.sandbox.lend:
            path = resolve_lent_path(self._repo.root, configured_path)
            if path.is_dir():
                layout.lend_path(path, writable=True)
            elif not self._checkout.contains_path(path):
                file_mounts.append(Mount(path.resolve(), str(path)))
        return file_mounts + layout.mounts

    def _list_unreachable_warnings(self, user_mounts: list[Mount]) -> list[str]:
        if not self._platform.host_tools or not self._platform.workdir:
            return []
        root = self._repo.root
        references = list(iter_external_path_dependencies(root))
        references += [*dependency.find_external_references() for dependency in self._dependencies]
        mount_points = [Path(mount.target) for mount in (*self._platform.mounts, *user_mounts)]
        return [
            format_unreachable_warning(source.relative_to(root), target)
            for target, source in {target: source for source, target in references}.items()
            if not any(is_in_directory(target, mount_point) for mount_point in mount_points)
        ]

    def _iter_non_editable_warnings(self) -> Iterator[str]:
        """Yield a warning for each installed copy of the project: it hides a candidate's code."""
        if self._options.setup:  # `setup` can install the candidate's code
            return
        for virtualenv in self.lent_directories:
            for site_packages in virtualenv.glob("lib/python*/site-packages"):
                for dist_info in self._checkout.iter_non_editable_installs(site_packages):
                    yield (
                        f"{virtualenv} has a copy of your own code ({dist_info.stem}), which tests "
                        "may import in place of a candidate's; install it with `pip install -e`"
                    )

    def _list_external_virtualenvs(self) -> list[Path]:
        """Return the active virtualenv, if it is outside the checkout."""
        virtualenv = Path(os.environ.get("VIRTUAL_ENV", ""))
        if not self._platform.host_tools or not virtualenv.is_absolute():
            return []
        is_external = not self._checkout.contains_path(virtualenv.resolve())
        return [virtualenv] if is_external and (virtualenv / "pyvenv.cfg").exists() else []


def _create_overlay_mount(
    mount: Mount, upper_root: Path, work_root: Path, changes: Path | None = None
) -> Mount:
    upper, work = (root / _hash_mount_target(mount) for root in (upper_root, work_root))
    upper.mkdir(parents=True)
    work.mkdir(parents=True)
    return Mount(upper, mount.target, writable=True, lower=mount.source, work=work, changes=changes)


def _add_nested_mounts(overlays: list[Mount], mounts: Sequence[Mount]) -> list[Mount]:
    """Return `overlays` with the `mounts` below them, which mask secrets and would be replaced."""
    targets = {Path(overlay.target) for overlay in overlays}
    others = [mount for mount in mounts if Path(mount.target) not in targets]
    nested = [mount for mount in others if not targets.isdisjoint(Path(mount.target).parents)]
    return sorted(overlays + nested, key=lambda mount: Path(mount.target))


def _is_copy_on_write(mount: Mount) -> bool:
    return mount.disposable and can_be_overlay_layer(mount.source)


def _hash_mount_target(mount: Mount) -> str:
    return hashlib.sha256(os.fsencode(mount.target)).hexdigest()[:16]
