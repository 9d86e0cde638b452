"""What each machine of a fleet could be given, and what that would cost and save."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tierkv.errors import ConfigError
from tierkv.planner.costs import DAY, GB, Costs, Seconds
from tierkv.planner.fleet import Fleet, Routed
from tierkv.planner.passes import Counts, lifetime_hits
from tierkv.planner.replay import Sizes
from tierkv.sizes import GIB, MAX_BYTES, format_size

SOURCES = ("engine", "host", "disk", "shared")
S3_BLOCK_TOKENS = 256
_HOST_GIB = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_LINKS = (10, 25, 50, 100, 200, 400, 800)  # Gb/s.
_FILLED = 0.9  # Of a drive.
_BUSIEST = 0.5  # The mean load of a drive or a link, which leaves room for peaks.
_LOOKUPS = 4  # The requests to a shared tier that find where a hit ends.
_SAMPLE = 20_000
_UNBOUNDED = 2**62


@dataclass(frozen=True)
class Option:
    """For one machine, but `shared` is for the fleet. `disk` is the part of the drives that tierkv is given."""

    host: int = 0
    drive: str | None = None
    drives: int = 0
    disk: int = 0
    shared: int = 0


@dataclass(frozen=True)
class Quote:
    """Dollars are for the fleet and a month. Rates are for one machine. `strains` say what cannot take its load."""

    option: Option
    shares: dict[str, float]  # Of the input tokens, by source.
    dollars: dict[str, float]
    saved_gpu_hours: float
    saved: float
    first_token: Seconds
    written_per_day: float
    wear: float  # Of what the drives are rated for.
    disk_busy: float
    network: int  # The link, in Gb/s, and then the mean traffic on it.
    network_used: float
    shared_bytes: int
    shared_requests: float  # A second, from the whole fleet.
    strains: tuple[str, ...]
    refused_pins: int = 0

    @property
    def cost(self) -> float:
        return sum(self.dollars.values())

    @property
    def net(self) -> float:
        return self.saved - self.cost

    @property
    def hit_ratio(self) -> float:
        return sum(self.shares.values())


class Market:
    """Prices every option within the fleet's limits by LRU's hits, and any one of them by a replay."""

    def __init__(self, costs: Costs, fleet: Fleet, fixed: Mapping[str, int]) -> None:
        """Sizes in `fixed` are not chosen."""
        self._costs, self._fleet, self._fixed = costs, fleet, fixed
        trace = costs.trace
        self.routed = routed = Routed(trace, costs.setup, fleet)
        self._stored_tokens = trace.offered_blocks * trace.block_tokens
        self._distinct_tokens = (len(trace.parents) - 1) * trace.block_tokens
        self._token_bytes = costs.setup.block_bytes(trace).disk / trace.block_tokens
        self._rows = slice(None, None, -(-len(costs.tokens) // _SAMPLE))
        self._drives = list(self._drive_choices())
        hosts = [size * GIB for size in _HOST_GIB if size * GIB < fleet.most_host] + [fleet.most_host]
        self._hosts = routed.local_hits("host", [fixed["host"]] if "host" in fixed else hosts)
        self._disks = routed.local_hits("disk", sorted({0, *(option.disk for option in self._drives)}))
        self._shared = routed.shared_hits(sorted({0, *self._shared_choices(), _UNBOUNDED}), fleet.traffic)
        self.ceiling = float(self._shared[_UNBOUNDED].sum() / costs.tokens.sum())
        if fleet.shared == "s3":
            self._shared[_UNBOUNDED] = np.minimum(self._shared[_UNBOUNDED], lifetime_hits(trace, DAY, 0))

    def _drive_choices(self) -> Iterator[Option]:
        wanted, most = self._fixed.get("disk"), self._fleet.most_drives
        if not wanted:
            yield Option()
        counts = sorted({count for count in (1, 2, 4, 8, 12, 16, most) if 0 < count <= most}) if wanted != 0 else []
        for (name, drive), count in itertools.product(self._costs.prices.drives.items(), counts):
            room = min(int(count * drive["tb"] * 1e12 * _FILLED) // GIB * GIB, MAX_BYTES)
            if room >= (wanted or 1):
                yield Option(0, name, count, wanted or room)

    def _shared_choices(self) -> list[int]:
        if self._fleet.shared != "valkey":
            return [_UNBOUNDED] if self._fleet.shared else []
        if "shared" in self._fixed:
            return [self._fixed["shared"]]
        everything = self._distinct_tokens * self._token_bytes * self._fleet.traffic
        top = max(4, int(np.ceil(np.log2(max(everything / GIB, 1)))))
        return [GIB << power for power in range(max(4, top - 7), top + 1)]

    def quotes(self) -> list[Quote]:
        """With the shared tier and without."""
        if not self._drives:
            raise ConfigError(
                f"{self._fleet.most_drives} drives cannot hold {format_size(self._fixed['disk'])}. Raise --max-drives."
            )
        choices = itertools.product(self._hosts, self._drives, (0, *self._shared_choices()))
        return [self.estimate(replace(drives, host=host, shared=shared)) for host, drives, shared in choices]

    def estimate(self, option: Option) -> Quote:
        host = self._hosts[option.host] if option.host else self._disks[0]
        local = np.maximum(host, self._disks[option.disk])
        return self._quote(option, host, local, self._new_tokens(local) * self._token_bytes, self._rows)

    def engines_alone(self) -> Quote:
        return self._quote(Option(), self._disks[0], self._disks[0], 0, slice(None))

    def confirm(self, option: Option) -> Quote:
        outcome = self.routed.replay(Sizes(0, option.host, option.disk), feeds_remote=bool(option.shared))
        hits = outcome.hits.astype(np.int64)
        quote = self._quote(option, hits[:, 1], hits.sum(axis=1), outcome.written_bytes, slice(None))
        return replace(quote, refused_pins=outcome.refused_pins)

    def _new_tokens(self, hits: Counts) -> int:
        return max(self._stored_tokens - int(hits.sum()), self._distinct_tokens)

    def _quote(self, option: Option, host: Counts, local: Counts, written: float, rows: slice) -> Quote:
        """Each tier has a head of the prompt, so it serves what it has beyond those above it."""
        costs, fleet, setup = self._costs, self._fleet, self._costs.setup
        hardware, prices, shared = costs.hardware, costs.prices, self._shared[option.shared]
        reach = list(
            itertools.accumulate((h[rows] for h in (self.routed.engine_hits, host, local, shared)), np.maximum)
        )
        served = [reach[0], *(more - fewer for fewer, more in itertools.pairwise(reach))]
        weight = costs.tokens.sum() / max(costs.tokens[rows].sum(), 1)
        a_second = fleet.traffic / fleet.machines / costs.seconds  # From a total over the trace, to one machine's rate.
        window = np.minimum(reach[-1], setup.model.window) * setup.model.window_bytes + setup.model.state_bytes
        disk_read, shared_read = (
            served[n].sum() * setup.model.full_bytes + window[served[n] > 0].sum() for n in (2, 3)
        )

        drive = prices.drives[option.drive] if option.drive else None
        lanes = min(max(option.drives, 1), hardware["machine"]["disk_gb_s"] / hardware["disk"]["read_gb_s"])
        written *= a_second * bool(drive)
        busy = disk_read * weight * a_second / hardware["disk"]["read_gb_s"]
        busy = (busy + written * setup.disk_ratio / hardware["disk"]["write_gb_s"]) / GB / lanes
        wear = written * DAY / (option.drives * drive["tb"] * 1e12 * drive["writes_per_day"]) if drive else 0

        sent = self._new_tokens(shared) * bool(option.shared)
        used = (sent * self._token_bytes + shared_read * weight / setup.disk_ratio) * a_second * 8 / GB
        needed = max(used / _BUSIEST, 8 * hardware["shared"]["read_gb_s"] / setup.disk_ratio)
        link = min(next((link for link in _LINKS if link >= needed), _LINKS[-1]), int(fleet.most_network))
        held, requests, fees = self._shared_bill(option, sent, served[3] > 0, served[3].sum(), weight)

        shared_speed = min(hardware["shared"]["read_gb_s"], link / 8 * setup.disk_ratio) * GB
        speeds = costs.read_speeds[1], costs.read_speeds[2] * lanes, shared_speed
        latencies = [hardware[name]["latency_ms"] / 1000 for name in SOURCES[1:]]
        reload, once = np.zeros(len(window)), np.zeros(len(window))
        for tokens, speed, latency, is_host in zip(served[1:], speeds, latencies, (True, False, False), strict=True):
            reload += tokens * (setup.model.full_bytes * (setup.model.copies if is_host else 1) / speed)
            once = np.where(tokens, latency + window * (setup.model.snapshot_copies if is_host else 1) / speed, once)
        spared = costs.prefill(reach[-1]) - reload - once
        gained = (spared - costs.prefill(reach[0])).sum() * weight
        hours = float(gained * setup.model.ranks * fleet.traffic * costs.per_month / 3600)

        drives_gb = option.drives * drive["tb"] * 1000 * drive["relative_price"] if drive else 0
        bought = {
            "host": option.host / GB * prices["host"]["per_gb"],
            "disk": drives_gb * prices["disk"]["per_gb"],
            "network": link * bool(option.shared) * prices["network"]["per_gbit"],
        }
        strains = {
            f"The drives take {wear:.1f} times the writes that they are rated for.": wear > 1,
            f"The drives are busy {busy:.0%} of the time, which leaves little for peaks.": busy > _BUSIEST,
            f"The shared tier takes {used:,.0f} of the network's {link} Gb/s (--max-network).": used > _BUSIEST * link,
        }
        return Quote(
            option,
            {name: float(n.sum() * weight / costs.tokens.sum()) for name, n in zip(SOURCES, served, strict=True)},
            {name: price * fleet.machines / prices[name]["months"] for name, price in bought.items()} | fees,
            hours,
            hours * prices["gpu"]["per_hour"],
            np.percentile(costs.prefill(costs.tokens[rows]) - spared, (50, 90, 99)),
            written * DAY,
            wear,
            float(busy),
            link * bool(option.shared),
            float(used),
            held,
            requests,
            tuple(said for said, holds in strains.items() if holds),
        )

    def _shared_bill(
        self, option: Option, sent: int, loads: Counts, loaded: int, weight: float
    ) -> tuple[int, float, dict[str, float]]:
        """The bytes that it holds, its requests a second, and the dollars for each. Each block is one request."""
        costs, fleet, model = self._costs, self._fleet, self._costs.setup.model
        if not (option.shared and fleet.shared):
            return 0, 0, {"shared_storage": 0, "shared_requests": 0}
        tariff, a_second = costs.prices[fleet.shared], fleet.traffic / costs.seconds
        block = max(model.page_tokens, S3_BLOCK_TOKENS if fleet.shared == "s3" else 0)
        snapshot = -(-model.window // block) + bool(model.state_bytes)
        puts = sent / block + snapshot * len(costs.tokens)
        gets = 2 * weight * (loaded / block + snapshot * loads.sum()) + _LOOKUPS * len(costs.tokens)
        held = option.shared if fleet.shared == "valkey" else int(sent * self._token_bytes * a_second * DAY)
        fees = (puts * tariff["per_million_writes"] + gets * tariff["per_million_reads"]) / 1e6
        storage, fees = held / GB * tariff["per_gb_month"], float(fees * fleet.traffic * costs.per_month)
        return held, float((puts + gets) * a_second), {"shared_storage": storage, "shared_requests": fees}


def choose(quotes: list[Quote], is_shared: bool, target: float | None, budget: float | None) -> list[Quote]:
    """The best first, and then those that a buyer would weigh against it."""
    sound = [quote for quote in quotes if not quote.strains]
    asked = [quote for quote in quotes if bool(quote.option.shared) == is_shared]
    asked = [quote for quote in asked if not quote.strains] or [min(asked, key=_strain)]
    if target and max(quote.hit_ratio for quote in asked) < target:
        raise ConfigError(
            f"Within the machines' limits this fleet hits at most {max(quote.hit_ratio for quote in asked):.1%}. "
            "Lower --target-hit, raise the limits, or try --routing prefix or --shared."
        )
    if budget and min(quote.cost for quote in asked) > budget:
        raise ConfigError(
            f"The cheapest option costs ${min(quote.cost for quote in asked):,.0f} a month. Raise --budget."
        )
    if target:
        best = min((quote for quote in asked if quote.hit_ratio >= target), key=lambda quote: quote.cost)
    elif budget:
        best = max((quote for quote in asked if quote.cost <= budget), key=lambda quote: (quote.hit_ratio, -quote.cost))
    else:
        best = max(asked, key=lambda quote: quote.net)
    by_net, kinds = sorted(sound, key=lambda quote: -quote.net), dict[tuple[bool, bool], Quote]()
    for quote in (best, *by_net):
        kinds.setdefault((bool(quote.option.drives), bool(quote.option.shared)), quote)
    frugal = min((quote for quote in sound if quote.net >= 0.8 * best.net), key=lambda quote: quote.cost, default=best)
    return list({quote.option: quote for quote in (*kinds.values(), frugal, *by_net[:3])}.values())[:4]


def _strain(quote: Quote) -> tuple[float, float]:
    return max(quote.wear, quote.disk_busy / _BUSIEST, quote.network_used / _BUSIEST / (quote.network or 1)), -quote.net
