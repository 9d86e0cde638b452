"""Whole records of real bf16 KV, checksum included, against zstd level 1 on the same blocks. One core."""

import numpy as np
import torch
import zstandard

from benchmarks.measuring import interleaved, report, require, timed
from benchmarks.real_kv import real_kv
from tierkv.disk.codec import Codec, Geometry
from tierkv.disk.record import pack_record, unpack_record

KEY = bytes(16)


def main() -> None:
    kv, codec, shape = real_kv(), Codec(), Geometry(rows=60, tokens=64, width=192, item_bytes=2)
    blocks = [part.contiguous().view(torch.uint8).numpy().ravel() for part in kv.split(64, dim=2)]
    compressor, decompressor = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()
    records = [pack_record(codec, KEY, block, shape) for block in blocks]
    frames = [compressor.compress(block.data) for block in blocks]
    out = np.empty_like(blocks[0])
    for block, record in zip(blocks, records, strict=True):
        unpack_record(codec, KEY, record, out)
        require(np.array_equal(out, block), "each block back")

    seconds = interleaved(
        {
            "encode": lambda: timed(lambda: [pack_record(codec, KEY, block, shape).size for block in blocks]),
            "zstd encode": lambda: timed(lambda: [len(compressor.compress(block.data)) for block in blocks]),
            "decode": lambda: timed(lambda: [unpack_record(codec, KEY, record, out) for record in records]),
            "zstd decode": lambda: timed(lambda: [decompressor.stream_reader(f).readinto(out.data) for f in frames]),
        },
        rounds=15,
    )
    report("ratio", kv.nbytes / sum(record.size for record in records), at_least=1.46)
    report("zstd ratio", kv.nbytes / sum(map(len, frames)))
    for work, target in (("encode", 1.5), ("decode", 2)):
        report(f"{work}, GB/s", kv.nbytes / seconds[work] / 1e9)
        report(f"{work} / zstd", seconds[f"zstd {work}"] / seconds[work], at_least=target)
