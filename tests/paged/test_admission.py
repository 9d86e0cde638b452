"""An engine's cache declines by default. Twelve prompts come in turn, and its memory holds two and a half."""

import pytest

from tests.paged.test_paged import Ranks
from tests.support.service import serving
from tierkv import Reason

PROMPTS = [[number] * 49 for number in range(12)]


def go_round(rig, path=None, to_pin=False, **settings):
    """Returns why the last round's prompts would now miss, the blocks dropped, and the requests that it counted."""
    engine, reasons = Ranks(rig, 1, path, host=15 * 384, **settings), []
    cache = engine.cache
    for tokens in PROMPTS * 12:
        request = cache.open(tokens, to_pin=to_pin)
        for computed in (16, 32, 49, 49):
            cache.save(request, [list(range(13))], computed)
            engine.step()
        cache.finish(request, "stop")
        reasons.append(cache.store.explain(tokens[:48]).reason)
    history = cache.store._core.directory.placement.history
    found = set(reasons[-12:]), cache.store.stats().dropped_blocks, history.reuse.now
    engine.close()
    return found


def test_it_declines_and_counts_that_neither_as_a_drop_nor_as_another_request(cpu):
    assert go_round(cpu) == ({Reason.COMPLETE, Reason.DECLINED}, 0, 144)


@pytest.mark.parametrize("options", [{"admission": "all"}, {"to_pin": True}], ids=str)
def test_it_takes_all_if_told_to_or_for_a_pin(cpu, options):
    assert go_round(cpu, **options)[0] == {Reason.COMPLETE}


def test_memory_takes_all_that_is_bound_for_a_service(cpu):
    with serving() as service:
        engine = Ranks(cpu, 1, service.url, host=15 * 384)
        for tokens in PROMPTS * 8:
            engine.save(tokens)
            engine.cache.store.flush()
        assert engine.cache.store._core.counters.stored_blocks > 0
        assert not any(engine.cache.store._core.directory.placement.admission.optional)
        engine.close()
