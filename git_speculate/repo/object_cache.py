"""A cache of the objects that a sandbox may read: those reachable from selected tips.

The repository's own store also holds stashes, files that were staged once, amended commits and
rivals' work. So a sandbox gets a *view*: hard links to the files in .git/outpost/objects.

The cache is a stack of layers. Each holds what its tips add to the layers below it. New tips add a
layer. When a tip becomes unreachable, its layer and those above it are dropped, and the objects
that are still required are added again. So the most stable tips are in the lowest layers.

A pack of the repository's that holds no other object is hard-linked. The remainder is repacked.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import msgspec
lazy from dulwich.object_format import get_object_format
lazy from dulwich.objects import ObjectID
lazy from dulwich.pack import PackIndex, load_pack_index

from git_speculate.repo.git import Git, encode_lines, encode_revision_range
from git_speculate.repo.objects import retry_on_missing_object
from git_speculate.util.files import remove_path, replace_atomically, write_file_durably
from git_speculate.util.locks import lock_path

_MAX_LAYER_COUNT = 24  # each is a pack for git to open
_LAYER_COUNT_AFTER_COMPACTION = 2
_MIN_LINKED_FILE_BYTES = 256 << 10  # a smaller pack or loose object is cheap to repack
_LIST_OBJECTS = ("rev-list", "--objects", "--no-object-names", "--stdin")
# Existing deltas are reused, and no time is spent on finding others.
_PACK_OBJECTS = ("pack-objects", "-q", "--window=0", "--compression=1", "--delta-base-offset")
_MAX_LFS_POINTER_BYTES = 1024
_LFS_POINTER_PATTERN = re.compile(rb"^oid sha256:([0-9a-f]{64})$", re.MULTILINE)


class ObjectSource(NamedTuple):
    """A repository to take objects from: the user's, or one of its submodules."""

    git: Git
    common_dir: Path
    object_format: str
    lfs_objects_dir: Path
    is_partial_clone: bool


class _CacheLayer(msgspec.Struct):
    tips: list[str]
    files: list[str] = []  # packs, indexes and loose objects, relative to the cache directory
    lfs_oids: list[str] = []


class _CacheState(msgspec.Struct):
    """state.json. Every layer depends on `settings`; `tips` is a digest of the last request."""

    settings: str
    tips: str = ""
    layers: list[_CacheLayer] = []


def populate_object_view(
    source: ObjectSource, tip_groups: Sequence[Collection[str]], baseline: str, view_directory: Path
) -> None:
    """Link the git and LFS objects that `baseline` and `tip_groups` reach into `view_directory`.

    `tip_groups` go from the most stable to the least. The view does not change when the cache
    does, or when the repository is repacked.
    """
    cache_directory = _get_cache_directory(source.common_dir)
    cache_directory.mkdir(parents=True, exist_ok=True)
    (view_directory / "objects").mkdir(parents=True, exist_ok=True)

    def update_cache() -> list[_CacheLayer]:
        with closing(_ObjectCache(source)) as cache:
            return cache.update_layers([*tip_groups, [baseline]], baseline)

    with lock_path(cache_directory):
        try:
            layers = update_cache()
        except FileNotFoundError:  # a gc has replaced a pack since it was listed
            layers = update_cache()
        for name in _list_files(layers):
            _link_or_copy_file(cache_directory / name, view_directory / "objects" / name)
    _link_lfs_objects(source, {*layer.lfs_oids for layer in layers}, view_directory)


def add_commit_to_object_view(
    source: ObjectSource, commit: str, baseline: str, view_directory: Path
) -> None:
    """Add the objects in `baseline..commit` to `view_directory`, but not to the cache."""
    revisions = encode_revision_range([commit], baseline)
    command = (*_PACK_OBJECTS, "--revs", "--non-empty", f"{view_directory}/objects/pack/pack")
    # Git writes the temporary pack in the repository, where a prune may delete it.
    retry_on_missing_object(lambda: source.git.run(*command, stdin=revisions))
    if source.lfs_objects_dir.is_dir():
        objects = source.git.run(*_LIST_OBJECTS, stdin=revisions).stdout.split()
        _link_lfs_objects(source, _find_lfs_oids(source.git, objects), view_directory)


def clear_object_cache(common_dir: Path) -> None:
    """Delete a repository's cache. Races that are running keep their views."""
    cache_directory = _get_cache_directory(common_dir)
    if cache_directory.is_dir():
        with lock_path(cache_directory):
            for path in cache_directory.iterdir():
                remove_path(path)


class _ObjectCache:
    """One update of a repository's cache, made under its lock."""

    def __init__(self, source: ObjectSource) -> None:
        self._source = source
        # Replace refs and grafts would make git walk another history than a sandbox sees.
        self._git = source.git.with_env(GIT_NO_REPLACE_OBJECTS="1", GIT_GRAFT_FILE="")
        self._cache_directory = _get_cache_directory(source.common_dir)
        self._state_file = self._cache_directory / "state.json"
        self._layers: list[_CacheLayer] = []
        self._pack_indexes: dict[Path, PackIndex] = {}
        self._object_directories = _list_object_directories(source.common_dir)
        self._has_lfs = source.lfs_objects_dir.is_dir()

    def close(self) -> None:
        for index in self._pack_indexes.values():
            index.close()

    def update_layers(
        self, tip_groups: Sequence[Collection[str]], baseline: str
    ) -> list[_CacheLayer]:
        tips = set().union(*tip_groups)
        digest = hashlib.sha256(encode_lines([baseline, *sorted(tips)])).hexdigest()
        state = self._load_state()
        if state.tips == digest:
            return state.layers

        self._layers = self._keep_reachable_layers(state.layers, tips)
        if len(self._layers) >= _MAX_LAYER_COUNT:
            del self._layers[_LAYER_COUNT_AFTER_COMPACTION:]
        if not self._layers:
            self._add_largest_pack(tips)
        for tip_group in tip_groups:
            if new_tips := set(tip_group) - self._get_cached_tips():
                self._add_layer(new_tips, self._list_objects(new_tips, *self._get_cached_tips()))
        if self._source.is_partial_clone:
            self._add_lazily_fetched_objects(baseline)

        state = _CacheState(state.settings, digest, self._layers)
        write_file_durably(self._state_file, msgspec.json.encode(state))
        self._delete_unreferenced_files()
        return self._layers

    def _load_state(self) -> _CacheState:
        """Return the saved state, or an empty one if that does not match the files."""
        shallow = self._source.common_dir / "shallow"
        shallow_commits = shallow.read_bytes() if shallow.exists() else b""
        settings = f"{hashlib.sha256(shallow_commits).hexdigest()} lfs={self._has_lfs}"
        try:
            state = msgspec.json.decode(self._state_file.read_bytes(), type=_CacheState)
        except FileNotFoundError, msgspec.DecodeError:
            return _CacheState(settings)
        paths = (self._cache_directory / name for name in _list_files(state.layers))
        is_complete = all(map(Path.exists, paths))
        return state if is_complete and state.settings == settings else _CacheState(settings)

    def _keep_reachable_layers(
        self, layers: list[_CacheLayer], tips: set[str]
    ) -> list[_CacheLayer]:
        """Return the `layers` below the first one with a tip that `tips` do not reach."""
        old_tips = {*layer.tips for layer in layers} - tips
        if not old_tips:
            return layers
        types = self._git.with_env(GIT_ALLOW_PROTOCOL="none").read_object_types(old_tips)
        commits = {tip for tip in old_tips if types[tip] == "commit"}
        unreachable = old_tips - commits  # a deleted tag, or a pruned object
        revisions = encode_revision_range(commits, *tips)
        unreachable.update(self._git.read_lines("rev-list", "--stdin", stdin=revisions))
        return list(takewhile(lambda layer: unreachable.isdisjoint(layer.tips), layers))

    def _add_largest_pack(self, tips: set[str]) -> None:
        """Add the pack that a clone or a gc left as the first layer, if it can be linked.

        It spans all the tip groups, so it fits in none of their layers. Its layer's tips are the
        newest commits in it, which stay reachable when a later commit is amended.
        """
        pack = max(self._iter_large_packs(), key=_get_file_size, default=None)
        if pack is None:
            return
        pack_tips = {tip for tip in tips if self._is_in_pack(pack, tip.encode())}
        ancestors = set()
        revisions = encode_lines(tips)
        for line in self._git.read_lines("rev-list", "--parents", "--stdin", stdin=revisions):
            commit, *parents = line.split(" ")
            if self._is_in_pack(pack, commit.encode()):
                pack_tips.add(commit)
                ancestors.update(parents)
        pack_tips -= ancestors
        objects = self._list_objects(pack_tips)
        if self._can_link_pack(pack, objects):
            self._add_layer(pack_tips, objects)

    def _add_lazily_fetched_objects(self, baseline: str) -> None:
        """Add the blobs of `baseline` that a partial clone fetched after its commit was cached."""
        oids = self._list_objects([f"{baseline}^{{tree}}"])
        if objects := {oid: None for oid in oids if not self._has_object(oid)}:
            self._add_layer([baseline], objects)

    def _list_objects(self, tips: Collection[str], *excluded_tips: str) -> dict[bytes, None]:
        """Return the ids that `tips` add to `excluded_tips`, in the best order for packing."""
        revisions = encode_revision_range(tips, *excluded_tips)
        # What a partial clone has not fetched, or a corrupt repository has lost, stays missing.
        output = self._git.run(*_LIST_OBJECTS, "--missing=allow-any", stdin=revisions).stdout
        return dict.fromkeys(output.split())

    def _add_layer(self, tips: Collection[str], objects: dict[bytes, None]) -> None:
        """Add a layer for `tips`. Linked objects are removed from `objects`; the rest is packed."""
        layer = _CacheLayer(sorted(tips))
        if self._has_lfs:
            layer.lfs_oids = _find_lfs_oids(self._git, objects)
        for pack in list(self._iter_large_packs()):
            if self._can_link_pack(pack, objects):
                for path in (pack, pack.with_suffix(".idx")):
                    _link_or_copy_file(path, self._cache_directory / "pack" / path.name)
                    layer.files.append(f"pack/{path.name}")
                for oid in self._get_pack_index(pack):
                    objects.pop(oid, None)
        for loose_oid, path in self._find_large_loose_objects(objects):
            name = f"{path.parent.name}/{path.name}"
            _link_or_copy_file(path, self._cache_directory / name)
            layer.files.append(name)
            objects.pop(loose_oid, None)
        if objects:
            layer.files += self._write_pack(objects)
        self._layers.append(layer)

    def _can_link_pack(self, pack: Path, objects: Collection[bytes]) -> bool:
        """Return whether `pack` has only `objects` and cached objects, and mostly the former."""
        index = self._get_pack_index(pack)
        if len(index) > 2 * len(objects):
            return False
        requested_count = 0
        for oid in index:
            if oid in objects:
                requested_count += 1
            elif not self._has_object(oid):
                return False
        return 2 * requested_count > len(index)

    def _find_large_loose_objects(self, objects: Collection[bytes]) -> list[tuple[bytes, Path]]:
        """Return the loose `objects` that are cheaper to link than to compress again."""
        prefixes = {oid[:2] for oid in objects}
        return [
            (oid, path)
            for prefix in prefixes
            for directory in self._object_directories
            for path in directory.glob(f"{prefix.decode()}/*")
            if (oid := prefix + os.fsencode(path.name)) in objects
            and _get_file_size(path) >= _MIN_LINKED_FILE_BYTES
        ]

    def _write_pack(self, objects: Collection[bytes]) -> list[str]:
        (self._cache_directory / "pack").mkdir(exist_ok=True)
        prefix = str(self._cache_directory / "pack/pack")
        names = self._git.read_lines(*_PACK_OBJECTS, prefix, stdin=b"\n".join([*objects, b""]))
        return [f"pack/pack-{name}{suffix}" for name in names for suffix in (".pack", ".idx")]

    def _delete_unreferenced_files(self) -> None:
        """Delete the files of dropped layers, and what a crash left."""
        referenced = set(_list_files(self._layers))
        for path in self._cache_directory.glob("*/*"):
            if f"{path.parent.name}/{path.name}" not in referenced:
                path.unlink(missing_ok=True)

    def _get_cached_tips(self) -> set[str]:
        return {*layer.tips for layer in self._layers}

    def _has_object(self, oid: bytes) -> bool:
        loose_name = f"{oid[:2].decode()}/{oid[2:].decode()}"
        return any(
            name == loose_name
            or (name.endswith(".pack") and self._is_in_pack(self._cache_directory / name, oid))
            for name in _list_files(self._layers)
        )

    def _iter_large_packs(self) -> Iterator[Path]:
        """Yield the repository's packs, and the cache's, which may be reusable."""
        for directory in (*self._object_directories, self._cache_directory):
            for index in directory.glob("pack/[!.]*.idx"):
                if _get_file_size(index.with_suffix(".pack")) >= _MIN_LINKED_FILE_BYTES:
                    yield index.with_suffix(".pack")

    def _is_in_pack(self, pack: Path, oid: bytes) -> bool:
        try:
            self._get_pack_index(pack).object_offset(ObjectID(oid))
        except KeyError:
            return False
        return True

    def _get_pack_index(self, pack: Path) -> PackIndex:
        if pack not in self._pack_indexes:
            object_format = get_object_format(self._source.object_format)
            self._pack_indexes[pack] = load_pack_index(pack.with_suffix(".idx"), object_format)
        return self._pack_indexes[pack]


def _list_object_directories(common_dir: Path) -> list[Path]:
    """Return the repository's object directory and its alternates."""
    directories = [common_dir / "objects"]
    for directory in directories:  # the list grows, since an alternate can have alternates
        if (file := directory / "info/alternates").exists():
            for line in os.fsdecode(file.read_bytes()).splitlines():
                alternate = (directory / line).resolve()
                if line and alternate.is_dir() and alternate not in directories:
                    directories.append(alternate)
    return directories


def _find_lfs_oids(git: Git, objects: Collection[bytes]) -> list[str]:
    """Return the ids in the LFS pointers among `objects`."""
    stdin = b"\n".join([*objects, b""])
    small_blobs = []
    for line in git.read_lines("cat-file", "--batch-check", "--buffer", stdin=stdin):
        oid, object_type, size = line.split(" ")
        if object_type == "blob" and int(size) <= _MAX_LFS_POINTER_BYTES:
            small_blobs.append(oid)
    contents = git.run("cat-file", "--batch", "--buffer", stdin=encode_lines(small_blobs)).stdout
    return sorted({oid.decode() for oid in _LFS_POINTER_PATTERN.findall(contents)})


def _link_lfs_objects(source: ObjectSource, oids: Collection[str], view_directory: Path) -> None:
    """Link the LFS objects `oids` into `view_directory`, except those not downloaded."""
    for oid in oids:
        name = f"{oid[:2]}/{oid[2:4]}/{oid}"
        if (source.lfs_objects_dir / name).exists():
            _link_or_copy_file(source.lfs_objects_dir / name, view_directory / "lfs/objects" / name)


def _list_files(layers: list[_CacheLayer]) -> list[str]:
    return [*layer.files for layer in layers]


def _get_cache_directory(common_dir: Path) -> Path:
    return common_dir / "outpost/objects"


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # a gc has just removed it
        return 0


def _link_or_copy_file(source: Path, target: Path) -> None:
    """Create `target` from `source`. Names are content hashes, so an existing file is correct."""
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # it is on another file system, or another user's
        with replace_atomically(target) as temporary_path:
            shutil.copyfile(source, temporary_path)
