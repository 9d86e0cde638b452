import random

import pytest

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, LAYOUT, put, sequence
from tierkv.directory import matching
from tierkv.keys import Chain, Prefix


@pytest.mark.parametrize("seed", range(3))
def test_climbing_the_tree_finds_what_looking_up_each_key_does(cpu, tmp_path, seed):
    choose, sequences = random.Random(seed), [sequence("root", 3)]
    store = cpu.open(LAYOUT, tmp_path, host=12 * BLOCK)
    for name in range(12):
        head = choose.choice(sequences)[: 4 * choose.randrange(8)]
        sequences.append(sequence(name, choose.randint(1, 6), after=head))
        put(store, sequences[-1][: 4 * choose.randrange(1, 14)])
        audit_idle(store)
    placement, seen = store._core.directory.placement, set()
    with store._core.lock:
        chains = [store._keys.prefix(tokens).anchor for tokens in sequences]
        # Engines that name their pages may ask for keys that are not each other's parents.
        chains += [Chain(c.group, c.kind, choose.sample(c.keys, len(c.keys))) for c in chains]
        for chain in chains:
            prefix = Prefix((chain,), chain, 4, 4 * len(chain.keys))
            for limit in (None, 0, 4, 10, 1000):
                wanted = matching.origins(placement, prefix, matching.match(prefix, placement.index.stored, limit))
                assert list(matching.locate(placement, prefix, limit)) == wanted
                seen.update(wanted)
    assert seen == {1, 2}
