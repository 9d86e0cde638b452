import pytest

from tierkv.directory.pages import PagePool, page_size
from tierkv.spans import Span


@pytest.mark.parametrize(
    ("sizes", "spine", "page"),
    [([1000], False, 1000), ([4096, 12288], False, 4096), ([4096], True, 256), ([4000, 4100], False, 256)],
)
def test_a_page_is_a_block_unless_the_blocks_differ(sizes, spine, page):
    assert page_size(sizes, spine) == page


def test_a_block_takes_the_lowest_free_pages_even_if_they_lie_apart():
    pool = PagePool(offset=1000, page_bytes=10)
    firsts = [pool.allocate(cost) for cost in (20, 10, 10)]
    pool.free(firsts[2], 10)
    pool.free(firsts[0], 20)
    assert pool.spans(pool.allocate(pool.cost(35)), 35) == [Span(1000, 20), Span(1030, 15)]
