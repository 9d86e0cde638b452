"""Timing and reporting."""

import statistics
import time
from collections.abc import Callable, Mapping


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(trials: Mapping[str, Callable[[], float]], rounds: int, warm: bool = True) -> dict[str, float]:
    """Each trial's median seconds. They take turns, in an order that reverses, so that drift hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in trials}
    for number in range(-warm, rounds):
        for name in list(trials)[:: 1 if number % 2 else -1]:
            result = trials[name]()
            if number >= 0:
                seconds[name].append(result)
    for name, values in seconds.items():
        low, middle, high = (f"{1000 * f(values):,.2f}" for f in (min, statistics.median, max))
        print(f"  {name}: {middle} ms (from {low} to {high}, {rounds} rounds)")
    return {name: statistics.median(values) for name, values in seconds.items()}


def report(what: str, value: float, at_most: float | None = None, at_least: float | None = None) -> None:
    verdict = ""
    if at_most is not None:
        verdict = f"  (target: at most {at_most}: {'met' if value <= at_most else 'MISSED'})"
    if at_least is not None:
        verdict = f"  (target: at least {at_least}: {'met' if value >= at_least else 'MISSED'})"
    print(f"{what}: {value:,.3f}{verdict}", flush=True)


def require(condition: object, what: str) -> None:
    """A benchmark that did not do what it claims to must not print a figure."""
    if not condition:
        raise SystemExit(f"The benchmark is invalid: it expected {what}.")
