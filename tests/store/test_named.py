"""Pages named by the engine: batches start anywhere, and the tree must still hold across evictions and restarts."""

import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.audit import audit_idle
from tests.support.damage import damage_block
from tierkv import InputError, Latent, Layout, Recurrent
from tierkv.store.named import NamedStore

TOKENS = 16
SHAPE = (4, TOKENS, 256)
LAYOUT = Layout(
    "keyed",
    groups=[Latent(layers=4, width=256, block_tokens=TOKENS), Recurrent(layers=1, width=4 * TOKENS * 256)],
)


def names(sequence, stop, start=0):
    return [f"{sequence}/{number}" for number in range(start, stop)]


def page(name):
    """Noise, so that every page takes the same room on disk."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randint(-(2**15), 2**15, SHAPE, dtype=torch.int16, generator=generator)


def put(store, batch, group=0, **keywords):
    return store.put_pages(group, batch, [page(name) for name in batch], **keywords)


def get(store, batch, group=0):
    """Reads into strided views, and checks both what was filled and what was not."""
    out = torch.zeros(SHAPE[0], len(batch), *SHAPE[1:], dtype=torch.int16).unbind(1)
    count = store.get_pages(group, batch, out)
    assert all(torch.equal(got, page(name)) for got, name in zip(out[:count], batch, strict=False))
    assert all(not got.any() or torch.equal(got, page(name)) for got, name in zip(out, batch, strict=True))
    return count


@pytest.fixture(params=["1MiB", 0], ids=["host", "no host"])
def reopen(request, tmp_path):
    stores = []

    def close():
        while stores:
            audit_idle(stores[-1])
            stores.pop().close()

    def reopen(between=lambda: None, disk="32MiB"):
        close()
        between()
        stores.append(NamedStore.open(LAYOUT, tmp_path, host=request.param, disk=disk))
        return stores[-1]

    yield reopen
    close()


def test_batches_that_continue_a_sequence_survive_a_restart(reopen):
    store = reopen()
    assert put(store, names("a", 5)) == 5
    assert put(store, names("a", 7, 5), after="a/4") == 2
    assert put(store, names("b", 2), after="a/2") == 2
    store = reopen()
    assert (get(store, names("a", 9)), get(store, names("a", 7, 3)), get(store, names("b", 2))) == (7, 4, 2)
    assert store.stats().requested_tokens == 15 * TOKENS
    assert store.stats().hit_tokens == 13 * TOKENS


def test_a_batch_whose_head_is_not_stored_is_kept(reopen):
    assert put(reopen(), names("a", 6, 4), after="a/3") == 2
    assert reopen().has_pages(0, names("a", 6, 3)) == [False, True, True]


def test_a_batch_that_overlaps_stored_pages_and_names_no_parent_survives_a_restart(reopen):
    store = reopen()
    put(store, names("a", 6))
    assert put(store, names("a", 9, 5)) == 4
    assert store.stats().stored_blocks == 9
    assert get(reopen(), names("a", 9)) == 9


def test_a_full_disk_drops_tails_first_though_the_head_is_older(reopen):
    store = reopen(disk="4MiB")
    for start in range(0, 60, 10):
        put(store, names("a", start + 10, start), after=f"a/{start - 1}")
    store.flush()
    put(store, names("b", 70))
    store = reopen(disk="4MiB")
    found = store.has_pages(0, names("a", 60))
    assert 0 < sum(found) < 60
    assert found == sorted(found, reverse=True)


def test_unlinked_pages_outlive_the_ones_before_them(reopen, tmp_path):
    put(reopen(), names("a", 3), group=1, linked=False)
    store = reopen(lambda: damage_block(tmp_path, LAYOUT.groups[1].block_tokens))
    assert sum(get(store, [name], group=1) for name in names("a", 3)) == 2
    assert sum(reopen().has_pages(1, names("a", 3))) == 2


def test_pages_may_be_named_in_any_order():
    chance, pool = random.Random(1), {name: page(name) for name in names("a", 8)}
    with NamedStore.open(LAYOUT, host="2MiB") as store:
        for _ in range(40):
            batch = chance.sample(list(pool), 5)
            assert store.put_pages(0, batch, [pool[name] for name in batch], linked=False) == 5
        audit_idle(store)


def test_groups_of_one_size_do_not_share_a_name(reopen):
    store = reopen()
    put(store, ["a"])
    assert (store.has_pages(0, ["a"]), store.has_pages(1, ["a"])) == ([True], [False])


def test_a_damaged_page_ends_the_hit_and_is_stored_again(reopen, tmp_path):
    put(reopen(), names("a", 6))
    store = reopen(lambda: damage_block(tmp_path, 4 * TOKENS))
    assert get(store, names("a", 6)) == 3
    assert store.stats().damaged_blocks == 1
    assert put(store, ["a/3"], after="a/2") == 1
    assert get(reopen(), names("a", 6)) == 6


@pytest.mark.parametrize(
    ("batch", "pages"),
    [(["a", "a"], [page("a")] * 2), (["a"], []), (["a"], [page("a")[1:]]), (["a"], [page("a").view(torch.uint8)])],
    ids=["name twice", "no page", "short page", "other items"],
)
def test_a_wrong_batch_is_refused(reopen, batch, pages):
    store = reopen()
    with pytest.raises(InputError):
        store.put_pages(0, batch, pages)
    assert store.has_pages(0, ["a"]) == [False]


def test_threads_that_store_load_and_delete_get_only_their_own_pages(reopen):
    store = reopen(disk="2MiB")

    def work(seed):
        rng, hits = random.Random(seed), 0
        for _ in range(40):
            sequence, start = rng.randrange(6), rng.randrange(12)
            batch = names(sequence, start + rng.randint(1, 8), start)
            put(store, batch, after=rng.choice([None, f"{sequence}/{start - 1}"]))
            hits += get(store, batch)
            if rng.random() < 0.03:
                store.delete(everything=True)
        return hits

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))
