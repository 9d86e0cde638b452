"""Copy speed by block size and direction on a real device, and what the copies cost a concurrent matmul."""

import sys
from collections.abc import Callable

import torch

from benchmarks.measuring import interleaved, report, require, timed
from tierkv import Error, KVStore, Layout
from tierkv.gpu.cuda import CudaDevice
from tierkv.gpu.device import Device
from tierkv.gpu.mover import Mover, Run
from tierkv.host.arena import HostArena
from tierkv.sizes import GIB, KIB, MIB, format_size


def copies(device: Device, nbytes: int, rounds: int) -> None:
    mover, memory = Mover(device, HostArena(2 * nbytes).tensor), device.empty(2 * nbytes)

    def trial(size: int, *directions: Callable[..., object]) -> Callable[[], float]:
        """The blocks go in reverse order, so that no two merge into one copy."""
        starts = range(0, nbytes, size)
        runs = [[Run(n * nbytes + at, (n + 1) * nbytes - size - at, size) for at in starts] for n in range(2)]

        def copy() -> None:
            for direction, half in zip(directions, runs, strict=False):
                direction(memory, half)
            require(mover.drain(60), "the copies to end")

        return lambda: timed(copy)

    ways = {"to host": [mover.to_host], "to device": [mover.to_device], "both ways": [mover.to_host, mover.to_device]}
    for way, directions in ways.items():
        sizes = (nbytes, *(size for size in (64 * KIB, 512 * KIB, 2 * MIB, 8 * MIB) if size < nbytes))
        seconds = interleaved({format_size(size): trial(size, *directions) for size in sizes}, rounds)
        for name, value in seconds.items():
            report(f"{way}, {name} blocks, GB/s", len(directions) * nbytes / value / 1e9)
            report(f"{way}, {name} blocks / one plain copy", seconds[format_size(nbytes)] / value)
    mover.close(60)


def through_the_store() -> None:
    layout = Layout("8B", layers=32, kv_heads=8, head_dim=128, block_tokens=16)
    tokens, matrix = list(range(8192)), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    kv = torch.randn(layout.groups[0].shape(8192), device="cuda", dtype=torch.bfloat16)

    def synced(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        return timed(lambda: (work(), torch.cuda.current_stream().synchronize()))

    for tier, gpu in (("gpu", 2 * GIB), ("host", 0)):
        with KVStore(layout, gpu=gpu, host=2 * GIB, device="cuda") as store:
            store.put(tokens, kv)
            require(store.lookup(tokens).by_tier[tier] == 8192, f"the prefix in the {tier} tier")
            seconds = interleaved({"get": lambda: synced(lambda: store.get(tokens, out=kv))}, 9)
            report(f"get from {tier}, GB/s", kv.nbytes / seconds["get"] / 1e9)

    with KVStore(layout, gpu=2 * GIB, host=2 * GIB) as store:
        store.put(tokens, kv)

        def multiply(reloading: bool) -> float:
            store.demote(tokens)
            store.flush()
            if reloading:
                store.prefetch(tokens)
            seconds = timed(lambda: ([matrix @ matrix for _ in range(12)], torch.cuda.current_stream().synchronize()))
            store.prefetch(tokens, wait=True)
            return seconds

        seconds = interleaved({"matmul": lambda: multiply(False), "beside a reload": lambda: multiply(True)}, 9)
        report("matmul beside a reload / alone", seconds["beside a reload"] / seconds["matmul"])


def main() -> None:
    try:
        device = CudaDevice("cuda")
    except Error as error:
        raise SystemExit(f"These benchmarks need a GPU. {error}") from None
    print(torch.cuda.get_device_name())
    if "--check" not in sys.argv:
        copies(device, GIB, rounds=9)
        through_the_store()


if __name__ == "__main__":
    main()
