"""What the codec could do with every core and no disk: the other limit of the disk's paths."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.measuring import require, timed
from tierkv.disk.codec import Codec, Geometry
from tierkv.disk.record import pack_record, unpack_record

_KEY, _TOKENS, _SAMPLE_BYTES = bytes(16), 64, 128 * 2**20


class Coding(NamedTuple):
    """The seconds are for all of the tensor."""

    ratio: float
    encode: float
    decode: float


def measure_coding(kv: torch.Tensor, is_fp8: bool) -> Coding:
    layers, _, _, heads, width = kv.shape
    shape = Geometry(rows=2 * layers, tokens=_TOKENS, width=heads * width * (1 + is_fp8), item_bytes=2 - is_fp8)
    parts, cores = kv.split(_TOKENS, dim=2), len(os.sched_getaffinity(0))
    chosen = parts[:: max(1, kv.nbytes // _SAMPLE_BYTES)]
    blocks = [part.contiguous().view(torch.uint8).numpy().ravel() for part in chosen]
    codecs, outs = [Codec() for _ in range(cores)], [np.empty_like(blocks[0]) for _ in range(cores)]
    records = [pack_record(codecs[0], _KEY, block, shape).copy() for block in blocks]

    def encode(core: int) -> None:
        for block in blocks[core::cores]:
            pack_record(codecs[core], _KEY, block, shape)

    def decode(core: int) -> None:
        for record in records[core::cores]:
            unpack_record(codecs[core], _KEY, record, outs[core])

    with ThreadPoolExecutor(cores) as threads:
        seconds = [
            np.median([timed(lambda work=work: list(threads.map(work, range(cores)))) for _ in range(5)])
            for work in (encode, decode)
        ]
    require(np.array_equal(outs[0], blocks[::cores][-1]), "the codec to give a block back")
    raw = sum(block.size for block in blocks)
    return Coding(raw / sum(record.size for record in records), *(float(s) * kv.nbytes / raw for s in seconds))
