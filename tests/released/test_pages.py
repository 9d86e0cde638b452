"""The keys and the bytes of a paged engine's blocks, as the first release made them. Never make these values anew."""

from hashlib import sha256

import torch

from tierkv.paged import PagedCache, PagedWorker, PageGroup


def counted(*shape, dtype):
    return (torch.arange(torch.Size(shape).numel()) % 251).to(dtype).view(shape)


def worker(rank):
    full = [counted(6, 4, 2, 8, dtype=torch.bfloat16).transpose(1, 2) + rank, counted(6, 4, 6, dtype=torch.float32)]
    return PagedWorker([full, [counted(6, 1, 1, 10, dtype=torch.int8) + rank]])


def test_pages_make_the_blocks_that_they_made_then():
    workers, groups = [worker(0), worker(1)], [PageGroup(4), PageGroup(8, window=12)]
    cache = PagedCache("m", groups, [each.shard for each in workers], block_tokens=8, host="1MiB")
    cache.save(cache.open(list(range(17))), [[3, 1, 4, 0], [5, 2]], 16)
    plan = cache.plan()
    for each in workers:
        cache.report(each.run(plan))
    stored = b"".join(group.contiguous().view(torch.uint8).numpy().tobytes() for group in cache.store.get(range(16)))
    assert cache.store.layout.model == "824ab3f180b3a617809286022d8bfd5a"
    assert sha256(stored).hexdigest() == "c202468218c2c0240c683f0c7b406bfee596eb182de2810974415543e918d208"
    cache.close()
