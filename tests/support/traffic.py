"""Seeded traffic of several kinds, and a driver that takes it through a directory as the live stores do."""

import heapq
import itertools
import random
from typing import NamedTuple

from tests.support.clocks import HandClock
from tierkv.directory import matching
from tierkv.directory.directory import Directory, Policy
from tierkv.directory.history import Stage
from tierkv.directory.storing import Offer
from tierkv.directory.tier import Capacities
from tierkv.keys import Chain, Kind, Prefix
from tierkv.layout import Latent

BLOCK_TOKENS = 512
_GROUP = Latent(layers=1, width=1, block_tokens=BLOCK_TOKENS)


class Request(NamedTuple):
    """`keys` are those of the prompt's whole blocks."""

    keys: list[bytes]
    tokens: int
    output: int | None = None
    tenant: str = ""

    def prefix(self, blocks=None):
        chain = Chain(_GROUP, Kind("model", self.tenant, 1, chained=True), self.keys[:blocks])
        return Prefix((chain,), chain, BLOCK_TOKENS, self.tokens if blocks is None else blocks * BLOCK_TOKENS)


class Traffic:
    """Each method is an endless stream of requests. Lengths of answers are noise, but in `chat`."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)

    def new(self, least, most=None):
        return [self.random.randbytes(16) for _ in range(self.random.randint(least, most or least))]

    def request(self, keys, output=None):
        tokens = len(keys) * BLOCK_TOKENS + self.random.randrange(BLOCK_TOKENS)
        return Request(keys, tokens, output or int(self.random.lognormvariate(5, 1)))

    def agents(self, count=24, spread=0.7):
        """Sessions that grow from a few system prompts, come back soon, and end. With no spread they take turns."""
        systems = [self.new(4) for _ in range(3)]
        due = sorted((self.random.random(), self.random.choice(systems) + self.new(1)) for _ in range(count))
        while True:
            now, keys = heapq.heappop(due)
            yield self.request(keys)
            ends = self.random.random() < 1 / 16 or len(keys) > 40
            keys = self.random.choice(systems) + self.new(1) if ends else keys + self.new(0, 2)
            heapq.heappush(due, (now + self.random.lognormvariate(0, spread), keys))

    def coding(self, count=12):
        """Long contexts in bursts of tool calls, with pauses for the user, short-lived sub-agents and compaction."""
        system, draw = self.new(12), self.random
        due = sorted((30 * draw.random(), True, system + self.new(2, 6)) for _ in range(count))
        while True:
            now, is_main, keys = heapq.heappop(due)
            yield self.request(keys)
            pause, keys = draw.lognormvariate(0, 0.7), keys + self.new(int(draw.expovariate(0.5)))
            if is_main and draw.random() < 0.04:
                heapq.heappush(due, (now + pause, False, system[:6] + self.new(2, 4)))
                pause += 10
            elif is_main and draw.random() < 0.12:
                pause = draw.lognormvariate(3, 1)
                keys = system + self.new(2, 6) if draw.random() < 0.2 else keys
            if is_main or draw.random() < 0.85:
                heapq.heappush(due, (now + pause, is_main, system + self.new(8) if len(keys) > 150 else keys))

    def chat(self):
        """One conversation in four goes on, after a pause. The rest ask once, and get a long answer."""
        system, due = self.new(1), []
        for now in itertools.count():
            if due and due[0][0] <= now:
                keys, stays = heapq.heappop(due)[1] + self.new(0, 1), self.random.random() < 0.8
                yield self.request(keys, 60)
            else:
                keys, stays = system + self.new(3, 12), self.random.random() < 0.25
                yield self.request(keys, 60 if stays else 600)
            if stays:
                heapq.heappush(due, (now + self.random.lognormvariate(4, 0.5), keys))

    def documents(self, count=200):
        """Questions on documents whose popularity follows Zipf's law."""
        system = self.new(1)
        texts = [system + self.new(3, 16) for _ in range(count)]
        weights = list(itertools.accumulate(1 / rank for rank in range(1, count + 1)))
        while True:
            yield self.request(self.random.choices(texts, cum_weights=weights)[0] + self.new(0, 2))

    def scan(self):
        while True:
            yield self.request(self.new(3, 16))

    def loop(self, count=40):
        return map(self.request, itertools.cycle([self.new(8) for _ in range(count)]))

    def recency(self):
        """The more recent, the likelier, and nothing else matters. No online policy beats LRU here."""
        stack = []
        while True:
            depth = int(self.random.expovariate(1 / 20))
            stack.append(
                stack.pop(-1 - depth) if depth < len(stack) and self.random.random() < 0.7 else self.new(3, 16)
            )
            yield self.request(stack[-1])

    def drift(self):
        """The popular documents are soon replaced by others."""
        while True:
            yield from itertools.islice(self.documents(50), 200)

    def phases(self, length=400):
        """What each phase teaches is wrong in the next."""
        for kind in itertools.cycle((self.documents, self.scan, self.recency, self.chat, self.agents)):
            yield from itertools.islice(kind(), length)


def open_directory(eviction, admission="all", **blocks):
    """A block takes one byte, and the clock stands still."""
    return Directory(Capacities(1, **blocks), Policy(eviction=eviction, admission=admission), HandClock())


def spill(directory):
    while moves := directory.spilling.begin_spills():
        for move in moves:
            directory.placement.finish(move)


def store(directory, offer):
    storing = directory.begin_store(offer)
    while not storing.done:
        for _, move in storing.begin(2**40):
            directory.placement.finish(move)
        spill(directory)
    storing.close()
    return storing


def put(directory, request):
    store(directory, Offer(request.prefix(), [range(len(request.keys))], output_tokens=request.output))


def load(directory, prefix):
    """Makes a hit recent, and leaves it in its tier."""
    directory.begin_load(prefix, matching.match(prefix, directory.index.stored)).close()


def load_then_put(directory, request):
    load(directory, request.prefix())
    put(directory, request)


def in_pieces(directory, request):
    """As the transformers connector: it loads only what it has looked up, and stores the rest with several puts."""
    have, count = matching.leading(request.prefix().anchor, directory.index.stored), len(request.keys)
    load(directory, request.prefix(have))
    for start in range(have, count, 4):
        end = min(start + 4, count)
        store(directory, Offer(request.prefix(end), [range(start, end)], prompt_tokens=request.tokens - 1))


def in_steps(directory, request):
    """As a paged engine: an offer for each step of the prefill, and an empty one at the end."""
    prefix, prompt = request.prefix(), request.tokens - 1
    load(directory, prefix)
    for start in range(0, len(request.keys), 4):
        numbers = range(min(start + 4, len(request.keys)))
        if store(directory, Offer(prefix, [numbers], prompt_tokens=prompt, settled=start * BLOCK_TOKENS)).declined:
            break
    store(directory, Offer(prefix, [()], prompt_tokens=prompt, output_tokens=request.output, stage=Stage.FINISH))


def hits(directory, requests, serve=put):
    """The blocks that hit."""
    count = 0
    for request in requests:
        count += matching.leading(request.prefix().anchor, directory.index.stored)
        serve(directory, request)
    return count
