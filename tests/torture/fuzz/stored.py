"""Targets for what is read from a cache folder. They mend the checksums, or no input would get past those."""

import contextlib
import json
import shutil
import sqlite3
import struct

import lmdb
import numpy as np
from xxhash import xxh3_128_digest

from tests.support.audit import audit_idle
from tests.support.damage import shard_files
from tests.torture import faults
from tests.torture.damages import PAGE, tree_pages
from tests.torture.folders import TOKENS, Sort, delete, load, pin, put
from tierkv import Sliding
from tierkv.disk import database
from tierkv.disk.batch import Batch, Gate
from tierkv.disk.codec import Codec, Geometry
from tierkv.disk.record import HEADER_BYTES, DamageError, pack_record, unpack_record
from tierkv.disk.sealing import CHECKSUM_BYTES, Seals
from tierkv.disk.shard import Located, Shard
from tierkv.disk.targets import Target
from tierkv.disk.workers import Scratch
from tierkv.errors import InputError
from tierkv.responses import ResponseCache
from tierkv.responses.journal import Row

_KEY = bytes(16)
_EDIT = struct.Struct("<BHB")
_SMALL = Sort("small", encrypted=False)


@contextlib.contextmanager
def _damage_is_a_refusal():
    try:
        yield
    except database.CORRUPTION as error:
        raise InputError from error


def _edited(data, pages, edits):
    """Each four bytes of `edits` choose one of `pages`, a place in it, and bits to flip there."""
    data = bytearray(data)
    for page, place, bits in _EDIT.iter_unpack(edits[: min(len(edits), 64) // _EDIT.size * _EDIT.size]):
        data[pages[page % len(pages)] + place % PAGE] ^= bits
    return data


def _no_edits(pages, places):
    return [_EDIT.pack(page, place, 0) for page in range(len(pages)) for place in places]


def _through_a_batch(record, out):
    """The block as the compiled loop decodes it, or None. The record stands as a piece that lay in the tree."""
    where = Located(-1, -1, PAGE, np.array([[0, record.size]]), np.array([[0, 1]]), record[None].copy(), None)
    batch = Batch([(_KEY, out.size, Target(out.ctypes.data, out.size), None)], Gate())
    return None if list(batch.read(where, np.empty(where.room_for(record.size), np.uint8))) else out


def records(_):
    """A record after its checksum. What decodes must also survive being encoded again."""
    faults.fence_arrays()
    codec, random, seeds = Codec(), np.random.default_rng(0), []
    codec.choice, codec.vector = "small", False
    shapes = [
        (1, 16, 8, 2),
        (2, 16, 24, 2),
        (1, 64, 64, 2),
        (3, 17, 40, 2),
        (1, 32, 31, 2),
        (2, 16, 9, 4),
        (1, 4, 99, 1),
    ]
    for shape in (Geometry(*numbers) for numbers in shapes):
        for spread in (0, 1, 12):
            values = (random.normal(size=shape.items) * 2 ** (spread * random.normal(size=shape.items))).astype("<f4")
            block = values.view(np.uint8).reshape(-1, 4)[:, 4 - shape.item_bytes :].copy().reshape(-1)
            seeds.append(pack_record(codec, _KEY, block, shape)[16:].tobytes())

    def attempt(data):
        data = data[:4] + _KEY + data[20:]
        rows, tokens, width = struct.unpack_from("<III", data.ljust(HEADER_BYTES), 20)
        shape = Geometry(rows, tokens, width, data[2] if len(data) > 2 else 1)
        for before in (True, False):
            faults.move_fence(before)
            out = np.empty(shape.nbytes if 0 < shape.nbytes <= 2**16 else 1, np.uint8)
            record = np.frombuffer(xxh3_128_digest(data) + data, np.uint8).copy()
            compiled = _through_a_batch(record, np.empty_like(out))
            try:
                unpack_record(codec, _KEY, record, out)
            except DamageError as error:
                assert compiled is None, "only the compiled loop takes it"
                if not before:
                    raise InputError from error
            else:
                assert compiled is None or (compiled == out).all(), "the twins differ"
        again = np.empty_like(out)
        unpack_record(codec, _KEY, pack_record(codec, _KEY, out, shape).copy(), again)
        assert (again == out).all(), "the codec lost bits"

    return seeds, attempt


def pages(folder):
    """Changes to LMDB's own pages. A file that passes the check is read and written through LMDB."""
    for sort, names in ((Sort("wide", encrypted=False), range(2)), (_SMALL, range(2, 12))):
        with sort.open(folder / "sound", disk="1MiB") as store:
            for name in names:
                put(store, name)
                store.flush()
            delete(store, names[0])
    sound = shard_files(folder / "sound")[0].read_bytes()
    runs = [at for at in range(0, len(sound), PAGE) if struct.unpack_from("<Q2xH", sound, at) == (at // PAGE, 4)]
    own, path, scratch = [0, PAGE, *tree_pages(sound), *runs[:4]], folder / "file.mdb", Scratch()
    path.touch()
    faults.fence_arrays()

    def attempt(edits):
        faults.move_fence(len(edits) % 2)
        with open(path, "r+b") as file:
            file.write(_edited(sound, own, edits))
            file.truncate()
        with _damage_is_a_refusal():
            shard = Shard(path, 2**24, Seals())
            shard.take_listing()
            found = [(serial, entry) for serial, entry in shard.scan() if entry]
            kept = [(entry, shard.read(serial, entry.record_bytes, scratch).copy()) for serial, entry in found[::9]]
            shard.last_serial = max((serial for serial, _ in found), default=0)
            shard.remove([serial for serial, _ in found[::2]])
            shard.add(kept)

    return _no_edits(own, (12, PAGE - 20)), attempt


def _planting(folder, file, table, label):
    """Returns the values of a table of a sound folder, and a function that opens a store with one replaced."""
    with _SMALL.open(folder / "sound") as store:
        for name in range(3):
            put(store, name)
        pin(store, 0, Sliding(10**6))

    @contextlib.contextmanager
    def opened(path):
        with (
            lmdb.open(str(path / file), subdir=False, max_dbs=2, sync=False) as env,
            env.begin(env.open_db(table), write=True) as txn,
        ):
            yield txn

    def attempt(name, body):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        with opened(shutil.copytree(folder / "sound", folder / "cache")) as txn:
            txn.put(name, Seals().seal_value(label, name, body))
        try:
            with _SMALL.open(folder / "cache", threads=1) as store:
                for number in range(3):
                    load(store, number)
                store.pins()
                audit_idle(store)
                store.delete(everything=True)
                assert put(store, 5) == TOKENS
                store.flush()
        except InputError as error:
            raise AssertionError("Damage must be a miss, and no error.") from error

    with opened(folder / "sound") as txn:
        return {name: value[CHECKSUM_BYTES:] for name, value in txn.cursor()}, attempt


def entries(folder):
    """The first byte chooses the entry that the rest replaces."""
    values, attempt = _planting(folder, "blocks-0001.mdb", b"entries", b"entry")
    names, seeds = list(values), [bytes([number]) + body for number, body in enumerate(values.values())]
    return seeds[::2], lambda data: attempt(names[sum(data[:1]) % len(names)], data[1:])


def pins(folder):
    values, attempt = _planting(folder, "pins.mdb", None, b"pin")
    fixed = json.loads(values[b"0"]) | {"sliding": None, "until": 4e9, "tier": "disk"}
    return [values[b"0"], json.dumps(fixed).encode()], lambda data: attempt(b"0", data)


def journal(folder):
    """Changes to the response cache's file or, after a brace, the payload of a row."""
    questions = [{"model": "m", "messages": [{"role": "user", "content": f"What is {n}?"}]} for n in range(8)]

    def opened():
        return ResponseCache(folder / "cache", embedder=lambda text: [1, 0, len(text)], ttl=None)

    with opened() as cache:
        for number, question in enumerate(questions):
            cache.store(question, {"answer": number, "more": "x" * 700 * number})
    sound = (path := folder / "cache" / "responses.sqlite").read_bytes()
    with contextlib.closing(sqlite3.connect(path)) as file:
        row = Row(*file.execute("SELECT * FROM responses").fetchone()[:-1])
    every = range(0, len(sound), PAGE)

    def attempt(data):
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        path.write_bytes(sound if (planted := data.startswith(b"{")) else _edited(sound, every, data))
        if planted:
            with contextlib.closing(sqlite3.connect(path)) as file, file:
                values = data[1:], row._replace(payload=data[1:]).checksum(), row.number
                file.execute("UPDATE responses SET payload = ?, checksum = ? WHERE number = ?", values)
        with opened() as cache:
            for number, question in enumerate(questions):
                match = cache.lookup(question)
                assert planted or not match or match.response["answer"] == number, "a wrong response"
            assert cache.store(questions[0], "new")
            assert cache.lookup(questions[0]).response == "new"

    return [b"{" + row.payload, *_no_edits(every[:4], (3, 18, 100, PAGE - 60))], attempt
