"""The demo's document: the user's file, or a made-up handbook."""

import json
import random
import unicodedata

from tierkv.errors import InputError
from tierkv.sizes import MIB, format_size

MAX_BYTES = 64 * MIB
_NOT_TEXT = {b"%PDF": "a PDF", b"PK\x03\x04": "a Word or zip file", b"\x1f\x8b": "compressed", b"{\\rtf": "RTF"}


def read_document(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the document {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {format_size(MAX_BYTES)}, the limit for a document.")
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {what}. Save it as plain text.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not Unicode text (see line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes, so it is not text. Save it as UTF-8.")
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n")).strip()
    if not text:
        raise InputError(f"{path} has no text.")
    return text


_OPENING = """Handbook of the Gannet Rock weather station

Gannet Rock is a weather station on a small island in the North Atlantic. It measures wind, rain and sea ice, and
sends a report to the mainland every morning. The station is powered by two wind turbines. A supply boat brings food
and fuel once a month. This handbook lists the routine checks that keep the station running."""

_PLACES = ("north mast", "boat house", "battery room", "radio hut", "east pier", "roof", "workshop", "pump house")
_THINGS = ("rain gauge", "barometer", "fog horn", "wind vane", "tide gauge", "heater", "antenna", "water filter")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_FAULTS = ("is covered in salt", "has come loose", "shows rust", "is iced over", "makes a noise", "has no power")
_CURES = ("rinse it with fresh water", "fit the spare", "tighten its bolts", "tell the mainland", "dry and oil it")


def handbook() -> str:
    """About 8,000 tokens, the same every time."""
    choose = random.Random(0)
    checks = [
        f"Check {number}. Every {choose.choice(_DAYS)}, go to the {choose.choice(_PLACES)} and inspect the "
        f"{choose.choice(_THINGS)}. If it {choose.choice(_FAULTS)}, {choose.choice(_CURES)} and write the time in "
        f"the station log. Allow {choose.randrange(5, 60, 5)} minutes."
        for number in range(1, 161)
    ]
    return "\n\n".join([_OPENING, *checks])
