"""When each request of a trace came."""

from collections.abc import Hashable
from datetime import UTC, datetime

from tierkv.errors import InputError
from tierkv.planner.trace import Trace
from tierkv.traces.dialects import IN_SECONDS, SESSION, Fields
from tierkv.traces.prompt import show
from tierkv.traces.records import STARTS, TIMES, number_in

UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_PAUSE_SECONDS = 30
_UNLIKELY_RATE = 200
_SPREADSHEET_DAYS = 40_000  # It counts them from 1900.


class Arrivals:
    """A field's first value settles its unit. `interleaved` is whether the file's order is not that of arrival."""

    def __init__(self, trace: Trace, rate: float | None, unit: str | None) -> None:
        self._trace, self._rate = trace, rate
        self._per_second = dict.fromkeys(TIMES, UNITS[unit]) if unit else {}
        self._is_timed: bool | None = None
        self._last: dict[Hashable, float] = {}  # The time of each session's latest request.
        self._starts: dict[Hashable, float] = {}  # Of the sessions that each count from zero.
        self._guessed = self._paused = self.interleaved = False

    def seconds(self, fields: Fields) -> float:
        key = next((key for key in TIMES if key in fields), None)
        session = fields.get(SESSION) or (str(fields["session_id"]) if "session_id" in fields else None)
        if key is None and session in self._last and (SESSION in fields or "delay" in fields):
            self.interleaved, self._paused = True, self._paused or "delay" not in fields
            seconds = self._last[session] + _delay(fields)
        else:
            self._check_timed(key is not None)
            seconds = self._time(key, fields) if key else self._by_rate()
            self.interleaved |= SESSION in fields or key in STARTS
            if key == "t" and SESSION in fields and seconds < 1e9:
                seconds += self._starts.setdefault(session, self._by_rate() if self._rate else 0)
        if session is not None:
            self._last[session] = seconds
        return seconds

    def _by_rate(self) -> float:
        return len(self._trace.tips) / (self._rate or 1)

    def _check_timed(self, is_timed: bool) -> None:
        if self._is_timed is None:
            self._is_timed = is_timed
        if self._is_timed != is_timed:
            raise InputError("some lines have a timestamp and others have none. Give it on all, or on none.")

    def _time(self, key: str, fields: Fields) -> float:
        if (number := number_in(value := fields[key])) is None:
            return _date(key, value)
        if key not in self._per_second:
            self._per_second[key] = self._unit(key, number, IN_SECONDS in fields)
        if not 0 <= (seconds := number / self._per_second[key]) < 1e10:
            raise InputError(f'"{key}" is {show(value)}, which is no time in the unit of this trace (--time-unit).')
        return seconds

    def _unit(self, key: str, number: float, in_seconds: bool) -> float:
        if since_1970 := next((unit for unit in UNITS.values() if 1e9 <= number / unit < 1e10), None):
            return since_1970
        if key in STARTS and number > _SPREADSHEET_DAYS:
            raise InputError(f'"{key}" is {number}, as if a spreadsheet had saved it. Give dates, or --time-unit.')
        is_guess = key == "timestamp" and not in_seconds
        self._guessed |= is_guess
        self._trace.notes.append(
            f'Each "{key}" is taken for {"milliseconds" if is_guess else "seconds"} (--time-unit).'
        )
        return UNITS["ms" if is_guess else "s"]

    def close(self) -> None:
        """Says what was made up."""
        trace, rate = self._trace, self._rate or 1
        if not self._is_timed:
            said = trace.notes if self._rate else trace.warnings
            said.append(f"The trace has no times, so {rate:g} requests come a second (--rate).")
        if self._paused:
            trace.warnings.append(
                f"The trace does not say when a session's next turn comes, so it is {_PAUSE_SECONDS} s later. The "
                "room that sessions need grows with that pause."
            )
        if len(self._starts) > 1 and self._rate:
            trace.notes.append(f"Sessions start one after another, so that {rate:g} requests come a second (--rate).")
        elif len(self._starts) > 1:
            trace.warnings.append(
                f"Each of the {len(self._starts):,} sessions counts its time from zero, so all start at once. Give "
                "--rate, in requests a second, to spread them out."
            )
        span = max(trace.times) - min(trace.times)
        if self._guessed and span and len(trace.times) > _UNLIKELY_RATE * max(span, 1):
            trace.warnings.append(
                f"If the times are milliseconds, {len(trace.times) / span:,.0f} requests come a second. If they are "
                "seconds, give --time-unit s."
            )


def _delay(fields: Fields) -> float:
    if "delay" not in fields:
        return _PAUSE_SECONDS
    if (delay := number_in(fields["delay"])) is None or not 0 <= delay < 1e12:
        raise InputError(f'"delay" must be a number of milliseconds, not {show(fields["delay"])}.')
    return delay / 1000


def _date(key: str, value: object) -> float:
    try:
        when = datetime.fromisoformat(str(value).strip().upper().removesuffix(" UTC"))
        return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    except ValueError:
        raise InputError(
            f'"{key}" must be a number or a time such as 2026-01-31T09:30:00Z, not {show(value)}.'
        ) from None
