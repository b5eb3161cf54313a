"""The stores, and the copying between them and a pool."""

import errno
import os
import random
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.v1.kvcache_pb2 import PRESENCE_STORED
from kvcache_svc import pieces
from kvcache_svc.memory import BlockLayout
from kvcache_svc.pool import Pool
from kvcache_svc.shared_memory import PoolFile
from kvcache_svc.tiers.copier import Copier
from kvcache_svc.tiers.disk import DiskStore
from kvcache_svc.tiers.host import HostStore
from support.kvcaches import host_bytes, start_kvcache
from support.meshes import eventually

SIZE, FILE_SIZE = 4000, 4096
KEYS = [bytes([number]) for number in range(8)]


def data_of(key, size=SIZE):
    return np.frombuffer(random.Random(key).randbytes(size), np.uint8)


def filled(store, keys):
    assert all(store.put(key, data_of(key)) for key in keys)
    return store


def held(store):
    """The keys that give their own data. No key may give other data."""
    found = {key: data for key in KEYS if (data := store.get(key, SIZE)) is not None}
    assert all((data == data_of(key)).all() for key, data in found.items())
    return list(found)


def reopened(store, folder, capacity):
    """As the next process finds it: the files, in a folder that no one has locked."""
    again = Path(folder, "again", store.folder.parent.name)
    again.mkdir(parents=True)
    (again / "0").mkdir()
    for file in store.folder.iterdir():
        file.rename(again / "0" / file.name)
    return DiskStore(str(again.parent), capacity)


@pytest.fixture
def disk(tmp_path):
    return DiskStore(str(tmp_path), 3 * FILE_SIZE)


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_the_least_recently_used_block_makes_room(kind, disk):
    store = filled(disk if kind == "disk" else HostStore(3 * FILE_SIZE), KEYS[:3])
    assert store.touch(KEYS[0]) and not store.touch(KEYS[7])
    filled(store, [KEYS[3]])
    assert not store.put(KEYS[4], data_of(KEYS[4], 4 * SIZE))
    assert held(store) == [KEYS[0], KEYS[2], KEYS[3]]
    assert 3 * SIZE <= store.used_bytes <= 3 * FILE_SIZE


def test_a_restart_keeps_the_order_and_meets_a_lower_bound(disk, tmp_path):
    filled(disk, KEYS[:3]).touch(KEYS[0])
    (disk.folder / "notes.txt").write_text("not a block")
    again = reopened(disk, tmp_path, 2 * FILE_SIZE)
    assert held(again) == [KEYS[0], KEYS[2]]
    assert {file.name for file in again.folder.iterdir()} == {"00.kv", "02.kv", "notes.txt"}


def test_a_file_of_version_1_has_these_bytes(disk):
    disk.put(b"key", np.frombuffer(b"data", np.uint8))
    header = b"dmeshkv\n\1\0\0\0\0\0\0\0" + bytes.fromhex("a336ca80eee604014395acaa370d8f6a")
    assert (disk.folder / "6b6579.kv").read_bytes() == header + b"data"


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "torn": lambda file: os.truncate(file, SIZE // 2),
    "one bit": lambda file: file.write_bytes((b := file.read_bytes())[:-1] + bytes([b[-1] ^ 1])),
    "another version": lambda file: file.write_bytes(
        file.read_bytes().replace(b"kv\n\1", b"kv\n\2", 1)
    ),
    "another key's": lambda file: file.write_bytes(file.with_name("00.kv").read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_a_miss_and_is_written_again(disk, damage):
    filled(disk, KEYS[:3])
    DAMAGE[damage](disk.folder / "01.kv")
    assert held(disk) == [KEYS[0], KEYS[2]]
    assert KEYS[1] not in disk and disk.used_bytes == 2 * FILE_SIZE
    assert held(filled(disk, [KEYS[1]])) == KEYS[:3]


def test_a_full_disk_keeps_the_newest_blocks_that_fit(disk, monkeypatch):
    rename, room = os.rename, [2]

    def rename_if_room(*names, **folders):
        if len(list(disk.folder.iterdir())) > room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(*names, **folders)

    monkeypatch.setattr(os, "rename", rename_if_room)
    assert held(filled(disk, KEYS[:5])) == KEYS[3:5]
    room[0] = 0
    assert not disk.put(KEYS[5], data_of(KEYS[5]))
    assert (list(disk.folder.iterdir()), disk.used_bytes) == ([], 0)


def test_each_service_has_a_private_folder(disk, tmp_path):
    filled(disk, KEYS[:1])
    disk.folder.parent.chmod(0o770)
    assert held(DiskStore(str(tmp_path), 3 * FILE_SIZE)) == []
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / disk.folder.parent.name).symlink_to(tmp_path)
    for bad in (tmp_path / "linked", disk.folder / "00.kv"):
        with pytest.raises(DraftmeshError, match="choose another --kv-disk-dir"):
            DiskStore(str(bad), FILE_SIZE)


def replace_by_copy(folder):
    shutil.copytree(folder.rename(folder.with_name("old")), folder)
    shutil.rmtree(folder.with_name("old"))


def replace_by_file(folder):
    shutil.rmtree(folder)
    folder.touch()


def add_blocks(folder):
    for number in range(0xA0, 0xA5):
        (folder / f"{number:x}.kv").write_bytes(bytes(FILE_SIZE))


MISHAPS = {
    "the folder is deleted": lambda folder: shutil.rmtree(folder.parents[1]),
    "the user's folder is deleted": lambda folder: shutil.rmtree(folder.parent),
    "the service's folder is deleted": shutil.rmtree,
    "it is emptied": lambda folder: [file.unlink() for file in folder.iterdir()],
    "it is moved away": lambda folder: folder.rename(folder.parents[2] / "moved"),
    "it is replaced by a copy": replace_by_copy,
    "all is replaced by a copy": lambda folder: replace_by_copy(folder.parents[1]),
    "it is replaced by a file": replace_by_file,
    "a backup is copied into it": add_blocks,
    "it is opened to all": lambda folder: [each.chmod(0o777) for each in (folder, folder.parent)],
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_disk_tier_recovers_private_locked_and_within_its_bound(tmp_path, mishap):
    disk = filled(DiskStore(str(tmp_path / "disk"), 3 * FILE_SIZE), KEYS[:3])
    time.sleep(0.02)  # a tick of the file system's clock
    MISHAPS[mishap](disk.folder)
    for key in KEYS[3:6]:
        filled(disk, [key])
        assert disk.used_bytes == len(list(disk.folder.iterdir())) * FILE_SIZE <= 3 * FILE_SIZE
    assert held(disk) == KEYS[3:6]
    assert disk.folder.parents[1] == tmp_path / "disk"
    assert not any(path.stat().st_mode & 0o077 for path in (disk.folder, disk.folder.parent))
    assert DiskStore(str(tmp_path / "disk"), FILE_SIZE).folder != disk.folder


def test_a_deleted_folder_that_another_service_has_taken_is_left_to_it(disk, tmp_path):
    shutil.rmtree(filled(disk, KEYS[:1]).folder)
    other = filled(DiskStore(str(tmp_path), 3 * FILE_SIZE), KEYS[1:3])
    assert held(filled(disk, KEYS[3:6])) == KEYS[3:6]
    assert held(other) == KEYS[1:3]


def test_a_link_in_the_folders_place_is_neither_read_nor_written(disk, tmp_path):
    private = filled(disk, KEYS[:1]).folder.parent
    elsewhere = shutil.copytree(private, tmp_path / "elsewhere")
    shutil.rmtree(private)
    private.symlink_to(elsewhere)
    assert not disk.put(KEYS[1], data_of(KEYS[1])) and held(disk) == []
    assert [file.name for file in (elsewhere / "0").iterdir()] == ["00.kv"]
    private.unlink()
    assert held(filled(disk, KEYS[1:3])) == KEYS[1:3]


def test_a_disk_that_is_read_only_for_a_while_keeps_its_blocks_and_its_bound(disk, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    filled(disk, KEYS[:3])
    for call in ("unlink", "rename", "utime"):
        monkeypatch.setattr(os, call, refuse)
    assert not any(disk.touch(key) or disk.put(key, data_of(key)) for key in KEYS)
    assert held(disk) == KEYS[:3] and disk.used_bytes == 3 * FILE_SIZE
    monkeypatch.undo()
    assert held(filled(disk, KEYS[3:5])) == KEYS[2:5]
    assert len(list(disk.folder.iterdir())) == 3


@pytest.fixture
def pool(tmp_path):
    pool = Pool(PoolFile(tmp_path / "target"), 2 * SIZE, 1)
    pool.memory, pool.writer = pool.file.map(2 * SIZE), 1
    pool.set_layout(BlockLayout(SIZE))
    return pool


def compute(pool, keys):
    """As a sequence does, from its admission to its end."""
    with pool.locked():
        blocks, _ = pool.blocks.acquire(pool.writer, len(keys))
        for block, key in zip(blocks, keys, strict=True):
            pool.memory.scatter(pool.memory.spans(block, SIZE), data_of(key))
        pool.blocks.publish(pool.writer, blocks, keys, 0)
        pool.blocks.release(pool.writer, blocks)


def test_a_block_that_is_evicted_while_it_is_copied_is_not_saved(pool, disk, monkeypatch):
    read, later = pieces.read, [KEYS[2:4]]

    def read_late(*arguments):
        if later:
            compute(pool, later.pop())
        read(*arguments)

    monkeypatch.setattr(pieces, "read", read_late)
    compute(pool, KEYS[:2])
    Copier([pool], None, disk, 20).finish()
    assert held(disk) == KEYS[2:4]


def test_a_prompt_that_does_not_fit_keeps_its_start(pool, tmp_path):
    disk = DiskStore(str(tmp_path), FILE_SIZE)
    compute(pool, KEYS[:2])
    Copier([pool], None, disk, 20).finish()
    assert held(disk) == KEYS[:1]


def test_a_disk_that_hangs_holds_up_neither_the_pool_nor_a_load(pool, disk, monkeypatch):
    hanging, freed = threading.Event(), threading.Event()
    filled(disk, KEYS[:2])
    get = disk.get
    monkeypatch.setattr(disk, "_write", lambda *_: (hanging.set(), freed.wait()))
    monkeypatch.setattr(disk, "get", lambda k, n: (k == KEYS[0] or freed.wait()) and get(k, n))
    copier = Copier([pool], None, disk, 0.5)
    compute(pool, KEYS[2:4])
    assert hanging.wait(20)
    compute(pool, KEYS[4:6])
    assert sum(key in disk for key in KEYS) == 2
    assert copier.load(pool, pool.writer, [0, 1], KEYS[:2]) == 1
    assert copier.load(pool, pool.writer + 1, [1], KEYS[:1]) == 0
    freed.set()
    copier.finish()


def test_a_saver_that_dies_can_run_the_exit_hook(pool, disk, monkeypatch):
    copier, finished = Copier([pool], None, disk, 20), threading.Event()
    monkeypatch.setattr(disk, "put", lambda *_: 1 / 0)
    monkeypatch.setattr(threading, "excepthook", lambda _: (copier.finish(), finished.set()))
    compute(pool, KEYS[:1])
    assert finished.wait(20)


def test_kills_in_the_middle_of_a_write_lose_only_unsaved_blocks(tmp_path):
    size, torn = 4 << 20, 0
    expected = np.stack([data_of(key, size) for key in KEYS])

    def files(name):
        return list(tmp_path.glob(f"disk/*/0/{name}"))

    for _ in range(30):
        with (
            start_kvcache(tmp_path, "32MiB", f"--kv-disk-dir={tmp_path}/disk") as service,
            service.attach(size, on_lost=lambda error: None) as writer,
        ):
            pages, saved = Path(service.describe().path).stat, len(files("*")) * size
            eventually(lambda pages=pages, saved=saved: pages().st_blocks * 512 >= saved)
            blocks, _ = writer.acquire(len(KEYS), []).result()
            memory = np.frombuffer(host_bytes(writer), np.uint8).reshape(-1, size)
            stored = len(files("*"))
            found = writer.lookup(KEYS).count(PRESENCE_STORED)
            assert found == writer.load(blocks, KEYS).result() == stored
            assert (memory[blocks[:stored]] == expected[:stored]).all()
            if torn == 2:
                return
            for file in files("*"):
                file.unlink()
            memory[blocks] = expected
            writer.publish(blocks, KEYS, 0)
            deadline = time.monotonic() + 20
            while not (files("07.kv") or (files("02.kv") and files("partial"))):
                assert time.monotonic() < deadline
            service.process.kill()
            service.process.wait()
            torn += len(files("partial"))
    pytest.fail("no kill came in the middle of a write")
