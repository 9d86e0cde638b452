"""Spoils a closed cache folder, working from the documented format alone."""

import struct

import lmdb


def shard_files(folder):
    return sorted(folder.glob("blocks-*.mdb"))


def rewrite(folder, end, change, table=b"pieces", nbytes=None):
    """Replaces the first piece, or the entry, of a block that ends at token `end`. A `change` to None deletes it."""
    for path in shard_files(folder):
        with lmdb.open(str(path), subdir=False, max_dbs=2, map_size=2**32) as env:
            entries, target = env.open_db(b"entries"), env.open_db(table)
            with env.begin(write=True) as txn:
                for serial, entry in list(txn.cursor(entries)):
                    found_end, found_bytes = struct.unpack_from("<II", entry, 8 + 1 + 32)
                    if found_end == end and nbytes in (None, found_bytes):
                        name = serial + (b"\0\0" if table == b"pieces" else b"")
                        value = change(txn.get(name, db=target))
                        return txn.delete(name, db=target) if value is None else txn.put(name, value, db=target)
    raise AssertionError(f"no block ends at token {end}")


def flip(value, at=-9):
    spoilt = bytearray(value)
    spoilt[at] ^= 0x10
    return bytes(spoilt)


def damage_block(folder, end, nbytes=None):
    rewrite(folder, end, flip, nbytes=nbytes)
