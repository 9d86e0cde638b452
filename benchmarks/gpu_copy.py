"""Copy speed by block size and direction on a real device, that of an engine's pages, and the cost to a matmul.

With or without a device, it then counts the host's work for each GB moved.
"""

from collections.abc import Callable

import torch

from benchmarks.gpu_calls import host_costs
from benchmarks.measuring import interleaved, report, require, timed
from tierkv import Error, KVStore, Layout
from tierkv.gpu import device as cuda
from tierkv.gpu.cuda import CudaDevice
from tierkv.gpu.device import Device
from tierkv.gpu.mover import Job, Mover, Run
from tierkv.host.arena import HostArena
from tierkv.paged.page_mover import BUFFER_BYTES, PageMover
from tierkv.paged.pages import PageTables, Piece
from tierkv.sizes import GIB, KIB, MIB, format_size

PLAIN = "one cudaMemcpyAsync"
WAYS = {
    "to host": [cuda.DEVICE_TO_HOST],
    "to device": [cuda.HOST_TO_DEVICE],
    "both ways": [cuda.DEVICE_TO_HOST, cuda.HOST_TO_DEVICE],
}


def _until_idle(device: Device, streams: list[int]) -> None:
    for stream in streams:
        while (status := device.runtime.streamQuery(stream)) == cuda.NOT_READY:
            pass
        require(status == cuda.SUCCESS, f"no CUDA error, but there was {status}")


def copies(device: Device, nbytes: int, rounds: int) -> None:
    """Each direction has its own half of both memories."""
    host, memory, runtime = HostArena(2 * nbytes).tensor, device.empty(2 * nbytes), device.runtime
    mover = Mover(device, host)
    streams = [runtime.streamCreateWithFlags(cuda.STREAM_NON_BLOCKING) for _ in range(2)]

    def plain(kinds: list[int]) -> None:
        for half, kind in enumerate(kinds):
            ends = memory.data_ptr() + half * nbytes, host.data_ptr() + half * nbytes
            runtime.memcpyAsync(*ends[:: 1 if kind == cuda.HOST_TO_DEVICE else -1], nbytes, kind, streams[half])
        _until_idle(device, streams)

    def in_blocks(size: int, kinds: list[int]) -> Callable[[], float]:
        """The blocks go in reverse order, so that no two merge into one copy."""
        starts = range(0, nbytes, size)
        runs = [[Run(n * nbytes + at, (n + 1) * nbytes - size - at, size) for at in starts] for n in range(2)]

        def copy() -> None:
            for kind, half in zip(kinds, runs, strict=False):
                (mover.to_device if kind == cuda.HOST_TO_DEVICE else mover.to_host)(memory, half)
            require(mover.drain(60) and not mover.broken, "the copies to end well")

        return lambda: timed(copy)

    for way, kinds in WAYS.items():
        sizes = [size for size in (64 * KIB, 512 * KIB, 2 * MIB, 8 * MIB) if size <= nbytes]
        trials = {format_size(size): in_blocks(size, kinds) for size in sizes}
        seconds = interleaved({PLAIN: lambda kinds=kinds: timed(lambda: plain(kinds)), **trials}, rounds)
        report(f"{way}, {PLAIN}, GB/s", len(kinds) * nbytes / seconds[PLAIN] / 1e9)
        for name in trials:
            report(f"{way}, {name} blocks, GB/s", len(kinds) * nbytes / seconds[name] / 1e9)
            report(f"{way}, {name} blocks / {PLAIN}", seconds[PLAIN] / seconds[name], at_least=0.9)
    for stream in streams:
        runtime.streamDestroy(stream)
    mover.close(60)


def pages(device: Device, blocks: int, rounds: int) -> None:
    """Llama-3.1-8B's pages of 16 tokens as vLLM lays them out, four to a block, in random places of a larger cache."""
    block_bytes, nbytes = 8 * MIB, blocks * 8 * MIB
    memory = device.empty(2 * nbytes)
    layers = list(memory.view(torch.bfloat16).view(32, 8 * blocks, 16, 8, 256).transpose(2, 3))
    host, chosen = HostArena(nbytes).tensor, torch.randperm(8 * blocks)[: 4 * blocks].view(blocks, 4).tolist()
    pieces = [Piece(0, tuple(p), 0, block_bytes, host.data_ptr() + n * block_bytes) for n, p in enumerate(chosen)]
    mover, fitting = PageMover(device, host, PageTables([layers]), BUFFER_BYTES), pieces[: BUFFER_BYTES // block_bytes]

    def whole(start: Callable[[], list[Job]]) -> Callable[[], float]:
        def copy() -> None:
            jobs = start()
            require(mover.drain(60) and not any(job.failed for job in jobs), "the copies to end well")

        return lambda: timed(copy)

    def gather() -> float:
        seconds = timed(lambda: (mover.start(False, fitting), _until_idle(device, [device.compute_stream()])))
        mover.drain(60)
        return seconds

    trials = {
        "save": whole(lambda: mover.start(False, pieces)),
        "load": whole(lambda: mover.start(True, pieces)),
        "plain save": whole(lambda: [mover.to_host(memory, [Run(0, 0, nbytes)])]),
        "plain load": whole(lambda: [mover.to_device(memory, [Run(0, 0, nbytes)])]),
    }
    seconds = interleaved(trials | {"gather": gather}, rounds)
    for way in ("save", "load"):
        report(f"{way} of an engine's pages, GB/s", nbytes / seconds[way] / 1e9)
        report(f"{way} of an engine's pages / {PLAIN}", seconds[f"plain {way}"] / seconds[way], at_least=0.9)
    report("the gather that the model waits for, GB/s", len(fitting) * block_bytes / seconds["gather"] / 1e9)
    if memory.is_cuda:
        _beside_a_matmul("a load into pages", lambda: mover.start(True, pieces), lambda: mover.drain(60))
    mover.close(60)


def _beside_a_matmul(what: str, start: Callable[[], object], finish: Callable[[], object]) -> None:
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)

    def multiply(beside: bool) -> float:
        if beside:
            start()
        seconds = timed(lambda: ([matrix @ matrix for _ in range(12)], torch.cuda.current_stream().synchronize()))
        finish()
        return seconds

    seconds = interleaved({"matmul": lambda: multiply(False), "beside": lambda: multiply(True)}, 9)
    report(f"matmul beside {what} / alone", seconds["beside"] / seconds["matmul"])


def through_the_store() -> None:
    layout = Layout("8B", layers=32, kv_heads=8, head_dim=128, block_tokens=16)
    tokens = list(range(8192))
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

        def send_down() -> None:
            store.prefetch(tokens, wait=True)
            store.demote(tokens)
            store.flush()

        send_down()
        _beside_a_matmul("a reload", lambda: store.prefetch(tokens), send_down)


def main() -> None:
    try:
        device = CudaDevice("cuda")
    except Error as error:
        device = None
        print(f"There is no GPU to measure, so no figure below is a GPU's. {error}")
    else:
        print(torch.cuda.get_device_name())
    if device:
        copies(device, GIB, rounds=9)
        pages(device, blocks=128, rounds=9)
        through_the_store()
    host_costs(tokens=8192, rounds=9)


if __name__ == "__main__":
    main()
