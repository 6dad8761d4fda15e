"""The cache of bases, which outlives a race.

A race holds a shared lock on its base's directory. Updating or removing a base takes an exclusive
one. The cache directory itself is locked only while a base is being selected.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from git_speculate.toolchains.directory_cache import ensure_cache_directory
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS
from git_speculate.util.files import measure_disk_usage, remove_path
from git_speculate.util.locks import acquire_lock, lock_path, try_lock
from git_speculate.util.logs import get_logger
from git_speculate.workspaces.base import Base, BaseManifest, read_manifest

logger = get_logger(__name__)


def acquire_cached_base(
    manifest: BaseManifest,
    max_cache_bytes: int,
    build_base: Callable[[Base], None],
    check_cancelled: Callable[[], None],
) -> Base:
    """Lock and return a base that matches `manifest`. Call `build_base` on a cache miss."""
    cache_directory = ensure_cache_directory("bases").resolve()
    with _hold_build_lock(manifest, check_cancelled):
        with lock_path(cache_directory):
            directories = _list_bases_oldest_first(cache_directory, manifest.family)[::-1]
            if base := _find_matching_base(directories, manifest):
                return base
            # An idle base of the same family is cheaper to update than an empty one.
            if not (base := next(filter(None, map(_try_lock_base, directories)), None)):
                new_directory = tempfile.mkdtemp(prefix=manifest.family, dir=cache_directory)
                base = _try_lock_base(Path(new_directory))
        assert base
        logger.debug("base cache miss: no usable base among %d of this setup", len(directories))
        try:
            build_base(base)
            with lock_path(cache_directory):  # flock does not downgrade a lock atomically
                acquire_lock(base.lock_descriptor, base.directory, shared=True)
            os.utime(base.directory)
            evict_cached_bases(max_cache_bytes=max_cache_bytes)
        except BaseException:
            base.release_lock()
            raise
        return base


def evict_cached_bases(
    *,
    max_cache_bytes: int = 0,
    prefix: str = "",
    min_idle_seconds: float = 0,
    dry_run: bool = False,
) -> int:
    """Remove idle bases, least recently used first, down to `max_cache_bytes`.

    Return the bytes freed. A base without a manifest is unusable, and is removed regardless.
    """
    cache_directory = ensure_cache_directory("bases").resolve()
    evicted_bases = []
    freed_bytes = 0
    with ExitStack() as locks:
        with lock_path(cache_directory):
            directories = _list_bases_oldest_first(cache_directory, prefix)
            manifests = [read_manifest(directory) for directory in directories]
            cache_bytes = sum(manifest.size for manifest in manifests if manifest)
            for directory, manifest in zip(directories, manifests, strict=True):
                is_recent = time.time() - _get_last_use_time(directory) < min_idle_seconds
                if is_recent or (manifest and cache_bytes <= max_cache_bytes):
                    continue
                if base := _try_lock_base(directory):
                    locks.callback(base.release_lock)
                    evicted_bases.append(base)
                    cache_bytes -= manifest.size if manifest else 0
        for base in evicted_bases:
            freed_bytes += measure_disk_usage(base.directory)
            if not dry_run:
                logger.debug("evicting base %s", base.directory)
                base.invalidate_manifest()
                remove_path(base.directory)
    return freed_bytes


@contextmanager
def _hold_build_lock(manifest: BaseManifest, check_cancelled: Callable[[], None]) -> Iterator[None]:
    """Serialize the races that request `manifest`, so that only the first one runs `setup`."""
    name = manifest.family + manifest.recipe
    # Each try opens the file again, so no waiter has it open when its holder unlinks it.
    while True:
        path = ensure_cache_directory("build-locks") / name
        if (descriptor := _try_lock_path(path, os.O_WRONLY | os.O_CREAT)) is not None:
            break
        check_cancelled()
        time.sleep(POLL_INTERVAL_SECONDS)
    with ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        cleanup.callback(path.unlink, missing_ok=True)
        yield


def _find_matching_base(directories: list[Path], manifest: BaseManifest) -> Base | None:
    for directory in directories:
        if not (base := _try_lock_base(directory, shared=True)):
            logger.debug("skipping base %s: another process is changing it", directory)
            continue
        with ExitStack() as lock:
            lock.callback(base.release_lock)
            if not (cached := read_manifest(directory)):
                logger.debug("skipping base %s: its manifest is missing or outdated", directory)
            elif cached.recipe != manifest.recipe:
                logger.debug("skipping base %s: setup's inputs or the lent files differ", directory)
            elif cached.tree != manifest.tree:
                logger.debug("skipping base %s: it has tree %s", directory, cached.tree)
            elif not base.is_intact(cached):
                base.invalidate_manifest()
            else:
                logger.debug("base cache hit: %s", directory)
                base.manifest = cached
                os.utime(directory)
                lock.pop_all()
                return base
    return None


def _list_bases_oldest_first(cache_directory: Path, prefix: str) -> list[Path]:
    paths = [path for path in cache_directory.iterdir() if path.name.startswith(prefix)]
    return sorted(filter(Path.is_dir, paths), key=_get_last_use_time)


def _get_last_use_time(directory: Path) -> float:
    try:
        return directory.stat().st_mtime
    except FileNotFoundError:  # another process has evicted it
        return 0


def _try_lock_base(directory: Path, *, shared: bool = False) -> Base | None:
    descriptor = _try_lock_path(directory, os.O_RDONLY, shared=shared)
    return None if descriptor is None else Base(directory, descriptor)


def _try_lock_path(path: Path, flags: int, *, shared: bool = False) -> int | None:
    """Return a locked descriptor of `path`, or None if it is locked or was just removed."""
    with suppress(FileNotFoundError), ExitStack() as cleanup:
        descriptor = os.open(path, flags, 0o666)
        cleanup.callback(os.close, descriptor)
        # A lock on an inode that its last holder removed from `path` excludes nobody.
        if try_lock(descriptor, shared=shared) and os.path.samefile(descriptor, path):
            cleanup.pop_all()
            return descriptor
    return None
