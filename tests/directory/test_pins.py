"""The rules of pins, which the store and the planner share. A block is four tokens and one page."""

import pytest

from tests.support.audit import audit_directory
from tests.support.clocks import HandClock
from tests.support.kv import BLOCK, LAYOUT, sequence
from tests.support.traffic import store
from tierkv import PinError, Sliding
from tierkv.directory.directory import Directory, Policy
from tierkv.directory.storing import Offer
from tierkv.directory.tier import Capacities
from tierkv.keys import KeyMaker

A, B = (KeyMaker(LAYOUT).prefix(sequence(name, 2)) for name in "ab")


@pytest.fixture
def directory():
    directory = Directory(Capacities(BLOCK, gpu=8 * BLOCK, host=8 * BLOCK), Policy(), HandClock())
    for prefix in (A, B):
        store(directory, Offer(prefix, [range(2)]))
    yield directory
    audit_directory(directory)


def test_an_id_extends_its_own_pin_and_no_other(directory):
    pins = directory.pins
    pin = pins.grant("id", b"", A, Sliding(5), None)
    assert pins.grant("id", b"", A, None, None) is pin
    for prefix, tier in ((B, None), (A, directory.tiers.host)):
        with pytest.raises(PinError, match="another prefix or tier"):
            pins.grant("id", b"", prefix, Sliding(1), tier)
    assert (pin.expiry, pin.tier.name, pin.tier.pinned_bytes) == (None, "gpu", 2 * BLOCK)


def test_a_refused_pin_leaves_no_trace(directory):
    def refuse(pin):
        raise PinError("no room")

    with pytest.raises(PinError, match="no room"):
        directory.pins.grant("id", b"", A, None, None, refuse)
    with pytest.raises(PinError, match="Only 8 of the 12 tokens"):
        directory.pins.grant("id", b"", KeyMaker(LAYOUT).prefix(sequence("a", 3)), None, None)
    assert (directory.pins.entries, directory.tiers.gpu.pinned_bytes) == ({}, 0)


def test_a_pin_below_its_blocks_is_whole_once_they_have_been_sent_down(directory):
    pins = directory.pins
    pin = pins.grant("id", b"", A, None, directory.tiers.host)
    with pytest.raises(PinError, match="2 blocks"):
        pins.check_whole(pin)
    assert [piece.end for piece in pins.begin_bringing(pin)] == [4, 8]
    directory.placement.end_all(directory.spilling.begin_spills(), ok=True)
    pins.check_whole(pin)
    assert pins.begin_bringing(pin) == []
