"""The kernel that copies pages: it compiles for real GPUs, and it and its twin put each byte where torch does."""

import ctypes
import os
import random
import shutil
import subprocess

import pytest
import torch

from tierkv.gpu import cuda
from tierkv.native import page_copy
from tierkv.paged.pages import PageTables, Piece

# What CUDA gives a kernel, and a launch that runs one thread after another.
ON_THE_CPU = """
#define __device__
#define __global__
#define __launch_bounds__(threads)
struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;
#include "pages.cu"
extern "C" void launch(const long long* table, unsigned blocks, unsigned rows, unsigned threads) {
    gridDim = {blocks, rows};
    blockDim = {threads, 1};
    for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) copy_pages(table);
}
"""
PAGES = 12


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_nvrtc_compiles_it(architecture):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(cuda.kernel_source(), "pages.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}"])
    finally:
        assert nvrtc.getProgramLog(program).strip("\0") == ""
    binary = nvrtc.getCUBIN(program)
    assert (binary[:4], b"copy_pages" in binary) == (b"\x7fELF", True)


@pytest.fixture(scope="module", params=["twin", "kernel on the CPU", pytest.param("cuda", marks=pytest.mark.gpu)])
def copier(request, tmp_path_factory):
    """The device of the tensors, and what runs a table."""
    if request.param == "twin":
        return "cpu", page_copy.copy_pages
    if request.param == "cuda":
        device = cuda.CudaDevice("cuda")
        return "cuda", lambda table: device.copy_pages(device.upload(table), (3, 2), device.compute_stream())
    if not (shutil.which("g++") or os.environ.get("CI")):
        pytest.skip("there is no g++")
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "pages.cu").write_text(cuda.kernel_source())
    (folder / "launch.cpp").write_text(ON_THE_CPU)
    # A GPU faults on a word that is not aligned, so that must stop this too.
    traps = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["g++", "-O1", "-shared", "-fPIC", *traps, "launch.cpp", "-o", "launch.so"], cwd=folder, check=True)
    launch = ctypes.CDLL(str(folder / "launch.so")).launch
    return "cpu", lambda table: launch(ctypes.c_void_p(table.ctypes.data), 3, 2, 7)


def random_layer(choose, device, wide):
    """Any order of dimensions in memory, with gaps. Returns it with all the memory that it is a view of."""
    dtype = choose.choice([torch.uint8, torch.int16, torch.int32])
    shape = [
        PAGES,
        *(choose.choice([1, 2, 3, 4]) for _ in range(choose.randrange(4))),
        choose.choice([1, 3, 4, 6]) * wide,
    ]
    order = choose.sample(range(len(shape)), len(shape))
    if wide > 1:
        order.append(order.pop(order.index(len(shape) - 1)))
    gaps = [choose.choice([0, 0, 1]) * (wide if dim == len(shape) - 1 else 1) for dim in order]
    memory = torch.randint(0, 100, [shape[dim] + gap for dim, gap in zip(order, gaps, strict=True)], dtype=dtype)
    memory = memory.to(device)
    return memory[tuple(slice(gap, None) for gap in gaps)].permute(*map(order.index, range(len(shape)))), memory


def record_of(layers, pages):
    """The order of a record's bytes, as the first release stored them."""
    parts = [layer[list(pages)].movedim(0, max(layer.ndim - 3, 0)).flatten() for layer in layers]
    return torch.cat([part.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for part in parts])


def test_each_byte_goes_where_torch_puts_it_and_no_other_is_touched(copier):
    device, run = copier
    words = set()
    for seed in range(150):
        choose, wide = random.Random(seed), 2 ** (seed % 5)
        made = [[random_layer(choose, device, wide) for _ in range(choose.randrange(1, 6))] for _ in range(2)]
        sections, free = [[layer for layer, _ in section] for section in made], choose.sample(range(PAGES), PAGES)
        blocks = [(choose.randrange(2), tuple(free.pop() for _ in range(choose.randrange(1, 5)))) for _ in range(3)]
        wanted = [record_of(sections[section], pages) for section, pages in blocks]
        records, tables = [torch.zeros_like(record) for record in wanted], PageTables(sections)

        def copy(is_load, blocks, records=records, choose=choose, wide=wide, tables=tables):
            pieces = []
            for (section, pages), record in zip(blocks, records, strict=True):
                cut = choose.randrange(len(record)) // wide * wide
                pieces += [
                    Piece(section, pages, a, b - a, record.data_ptr() + a) for a, b in ((cut, len(record)), (0, cut))
                ]
            run(table := tables.table(is_load, pieces))
            words.add(table[1])

        copy(False, blocks)
        assert all(map(torch.equal, records, wanted)), seed

        skipped = {pages[0] for _, pages in blocks[:2]}
        expected = [memory.clone() for section in made for _, memory in section]
        for section, pages in blocks:
            for layer in sections[section]:
                layer[[page for page in pages if page not in skipped]] = 101
        for (section, pages), record in zip(blocks, records, strict=True):
            marks = [torch.zeros_like(layer) for layer in sections[section]]
            for mark in marks:
                mark[[page for page in pages if page in skipped]] = -1 if mark.dtype != torch.uint8 else 255
            record |= record_of(marks, pages)
        copy(True, [(section, tuple(-1 if page in skipped else page for page in pages)) for section, pages in blocks])
        assert all(map(torch.equal, (memory for section in made for _, memory in section), expected)), seed
    assert words == {1, 2, 4, 8, 16}


def test_cupy_takes_a_stream_by_its_handle():
    streams = pytest.importorskip("cupy.cuda.stream")
    assert [streams.Stream.from_external(cuda._Lent(handle)).ptr for handle in (0, 12345)] == [0, 12345]
