import random

import pytest

from tierkv.directory.pages import PagePool, page_size
from tierkv.spans import Span


@pytest.mark.parametrize(
    ("sizes", "spine", "page"),
    [([1000], False, 1000), ([4096, 12288], False, 4096), ([4096], True, 256), ([4000, 4100], False, 256)],
)
def test_a_page_is_a_block_unless_the_blocks_differ(sizes, spine, page):
    assert page_size(sizes, spine) == page


def test_a_block_takes_one_run_if_there_is_one_and_else_the_fewest():
    pool = PagePool(offset=1000, page_bytes=10, capacity=70)
    firsts = [pool.allocate(cost) for cost in (20, 10, 10, 10, 20)]
    for number, cost in ((0, 20), (2, 10), (3, 10)):
        pool.free(firsts[number], cost)
    split = pool.allocate(pool.cost(35))
    assert pool.spans(split, 35) == [Span(1000, 20), Span(1030, 15)]
    pool.free(split, 40)
    pool.free(firsts[1], 10)
    assert pool.spans(pool.allocate(50), 45) == [Span(1000, 45)]


def test_blocks_of_mixed_sizes_never_overlap_and_stay_in_few_runs():
    pool, choose, held, used, runs = PagePool(0, 1, 20_000), random.Random(0), {}, 0, []
    for _ in range(20_000):
        size = choose.choice((1, 32, 32, 45, 480))
        while used + size > pool.capacity:
            pool.free(page := choose.choice(list(held)[:16]), held[page])
            used -= held.pop(page)
        held[page := pool.allocate(size)] = size
        used += size
        runs.append(len(pool.spans(page, size)))
    pages = [n for page, size in held.items() for span in pool.spans(page, size) for n in range(span.offset, span.end)]
    assert (len(set(pages)), max(pages) < pool.capacity) == (used, True)
    assert sum(runs[-5000:]) / 5000 < 8
