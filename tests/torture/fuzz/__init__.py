"""A fuzz target for each parser. It takes a folder, and returns seeds and a function to try bytes with."""

from tests.torture.fuzz import stored, texts, wire

# A name -> the target, its inputs in a full run, and the modules whose branches guide atheris.
TARGETS = {
    "records": (stored.records, 100_000, "tierkv.disk"),
    "pages": (stored.pages, 6_000, "tierkv.disk"),
    "entries": (stored.entries, 1_500, "tierkv.disk tierkv.directory.restoring"),
    "pins": (stored.pins, 1_500, "tierkv.disk.pinfile tierkv.core.pins tierkv.expiry"),
    "journal": (stored.journal, 4_000, "tierkv.responses"),
    "requests": (
        wire.requests,
        20_000,
        "tierkv.service tierkv.layout tierkv.keys tierkv.store.raw tierkv.core.catalog",
    ),
    "archives": (wire.archives, 5_000, "tierkv.store.archive tierkv.store.raw tierkv.core.catalog"),
    "answers": (wire.answers, 40_000, "tierkv.client"),
    "traces": (texts.traces, 20_000, "tierkv.planner tierkv.traces"),
    "logs": (texts.logs, 10_000, "tierkv.lint tierkv.traces"),
    "schemas": (texts.schemas, 30_000, "tierkv.modules"),
    "settings": (texts.settings, 30_000, "tierkv.service tierkv.settings tierkv.sizes tierkv.cipher"),
}
