"""A directory that several tenants share: each has a quota, and routers can follow what is stored."""

import heapq
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tierkv.clock import Clock
from tierkv.directory.directory import Directory, Policy
from tierkv.directory.pins import PinEntry
from tierkv.directory.storing import Offer, Storing
from tierkv.directory.tier import Capacities
from tierkv.errors import PinError
from tierkv.keys import Kind
from tierkv.results import Reason

_Rank = tuple[bool, float, int, int]  # Whether it is NORMAL, the time of use, -end, and the block.


class Quota(NamedTuple):
    """`nbytes` counts each block once, in whichever tiers it is, at the most that it could take in any."""

    nbytes: int
    pins: int


def owner(tenant: str) -> str:
    """The tenant `acme/alice` has blocks of its own, and shares the key and the quota of `acme`."""
    return tenant.partition("/")[0]


@dataclass
class Account:
    """`leaving` is a heap: LOW blocks, then the oldest. It may be out of date, and is put right as it is read."""

    quota: Quota
    nbytes: int = 0
    blocks: int = 0
    leaving: list[_Rank] = field(default_factory=list)
    pins: set[str] = field(default_factory=set)

    @property
    def overdrawn(self) -> bool:
        return self.nbytes > self.quota.nbytes


class SharedDirectory(Directory):
    """A tenant at its quota pays for a new block with its own oldest, before the tiers are asked for room."""

    def __init__(self, sizes: Capacities, policy: Policy, clock: Clock, quotas: Mapping[str, Quota]) -> None:
        super().__init__(sizes, policy, clock)
        self.record_bytes: Callable[[Kind], int] = lambda _: 0  # The driver's, if it has a disk.
        self.accounts = {name: Account(quota) for name, quota in quotas.items()}
        if quotas:
            self.index.on_key = self._count

    def _account(self, block: int) -> Account | None:
        return self.accounts.get(owner(self.index.kind[block].tenant))

    def _count(self, block: int, change: int) -> None:
        index = self.index
        if not (account := self._account(block)):
            return
        kind = index.kind[block]
        account.nbytes += change * max(self.tiers.memory[0].cost(kind.nbytes), self.record_bytes(kind))
        account.blocks += change
        if leaf := block if change > 0 else index.parent[block]:
            heapq.heappush(account.leaving, self._rank(leaf))
        if len(account.leaving) > 2 * account.blocks + 1024:
            live = {b for *_, b in account.leaving if index.key[b] and self._account(b) is account}
            account.leaving[:] = sorted(map(self._rank, live))

    def _rank(self, block: int) -> _Rank:
        """A block that is just being added has no time or priority yet. It comes up first, and is ranked then."""
        used_at = self.index.used_at[block]
        return used_at > 0 and not self.index.low[block], used_at, -self.index.end[block], block

    def begin_store(self, offer: Offer) -> Storing:
        storing, prefix, index = super().begin_store(offer), offer.prefix, self.index
        account, news = self.accounts.get(owner(prefix.anchor.kind.tenant)), self.placement.departures.news
        if account:
            self._trim(account, low_only=True)
        if news is None and not (account and account.overdrawn):
            return storing
        keys = (key for chain in prefix.chains for key in chain.keys[offer.settled // chain.group.block_tokens :])
        blocks = [block for block in map(index.blocks.get, keys) if block]
        new = [block for block in blocks if not self.placement.present(block)]
        if news is not None:
            news += (index.key[block] for block in new)
        if account:  # Room for LOW blocks never costs a NORMAL one.
            storing.dropped += self._refuse(account, filter(index.low.__getitem__, new))
            self._trim(account)
            storing.dropped += self._refuse(account, new)
            if account.overdrawn and (gap := [block for block in new if index.key[block]]):
                # These have adopted orphans, which must go before them.
                start = min(index.end[block] for block in gap)
                self._refuse(account, (b for b in blocks if index.end[b] >= start and not self.placement.pinned(b)))
                storing.dropped += sum(not index.key[block] for block in gap)
        return storing

    def _refuse(self, account: Account, new: Iterable[int]) -> int:
        """Takes back the tail of a put until the rest fits, and returns the count."""
        count = 0
        for block in self.index.tail_first(new) if account.overdrawn else ():
            if account.overdrawn and self.index.key[block] and self._is_leaf(block):
                self.placement.delete(block, Reason.EVICTED)
                count += 1
        return count

    def fit_quotas(self) -> None:
        """For a folder that was filled under larger ones. Else what is over would crowd out the other tenants."""
        for account in self.accounts.values():
            self._trim(account)

    def _is_leaf(self, block: int) -> bool:
        return not any(self.index.key[child] for child in self.index.children(block))

    def _trim(self, account: Account, low_only: bool = False) -> None:
        """Deletes leaves only. A parent is queued again when it loses a child."""
        index, heap, tied = self.index, account.leaving, set()
        while heap and account.overdrawn and not (low_only and heap[0][0]):
            rank = heapq.heappop(heap)
            if not index.key[block := rank[-1]] or self._account(block) is not account or not self._is_leaf(block):
                continue
            if rank < self._rank(block):
                heapq.heappush(heap, self._rank(block))
            elif index.holds[block] or self.placement.pinned(block):
                tied.add(block)
            else:
                for tier in self.tiers.named.values():
                    tier.evicted += bool(index.where[block] & tier.bit)
                self.placement.delete(block, Reason.EVICTED)
        for block in tied:
            heapq.heappush(heap, (not index.low[block], self.placement.stamp(), -index.end[block], block))

    def covers(self, tenant: str | None, kind: Kind) -> bool:
        """An account's name takes in its users."""
        return owner(kind.tenant) == tenant if tenant in self.accounts else super().covers(tenant, kind)

    def usage(self) -> dict[str, dict[str, int]]:
        return {
            name: {"quota_bytes": account.quota.nbytes, "used_bytes": account.nbytes, "blocks": account.blocks}
            | {"quota_pins": account.quota.pins, "pins": sum(pin in self.pins.entries for pin in account.pins)}
            for name, account in self.accounts.items()
        }

    def charge_pin(self, pin: PinEntry, restoring: bool = False) -> None:
        """Raises if the tenant may have no more."""
        tenant = self.index.kind[pin.tips[0]].tenant
        if not (account := self.accounts.get(owner(tenant))):
            return
        if len(account.pins) >= account.quota.pins and not restoring:
            account.pins = {pin_id for pin_id in account.pins if pin_id in self.pins.entries}
            if len(account.pins) >= account.quota.pins:
                raise PinError(f"Tenant {owner(tenant)!r} may have {account.quota.pins:,} pins. Release one.")
        account.pins.add(pin.id)
