"""Responses that vLLM makes in the background. No client need come back for one, so the gateway asks for its usage."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator

import httpx2

from tierkv.clock import Deadline
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.chat import RefusedError, Rule, Usage
from tierkv.service.gateway.upstream.answered import Pins, said_by_plugin, sort_pins
from tierkv.service.gateway.upstream.dialects import Responses
from tierkv.service.gateway.upstream.servers import NONSENSE

_log = logging.getLogger("tierkv")
_MOST_OF_A_TENANT = 256
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10
_SILENT_SECONDS, _MOST_SECONDS = 300, 3600


class Background:
    """`count` gets a tenant and a usage, once for each response that is followed."""

    def __init__(self, client: httpx2.AsyncClient, rule: Rule, count: Callable[[str, Usage], None]) -> None:
        self._client, self._rule, self._count = client, rule, count
        self._running, self._tasks = Counter[str](), set[asyncio.Task[None]]()

    @contextlib.contextmanager
    def starting(self, tenant: str) -> Iterator[None]:
        """Holds one of the tenant's places until the request has ended, or `follow` has taken another."""
        if self._running[tenant] >= _MOST_OF_A_TENANT:
            raise RefusedError(f"At most {_MOST_OF_A_TENANT} responses may run in the background.", status=429)
        self._running[tenant] += 1
        try:
            yield
        finally:
            self._running[tenant] -= 1

    def follow(self, url: str, tenant: str, pins: Pins) -> None:
        self._running[tenant] += 1
        self._tasks.add(task := asyncio.create_task(self._follow(url, tenant, pins)))
        task.add_done_callback(self._tasks.discard)

    async def _follow(self, url: str, tenant: str, pins: Pins) -> None:
        try:
            usage = await self._await_end(url, pins)
        finally:
            self._running[tenant] -= 1
        if usage is None:
            _log.warning("vLLM gave no usage for a background response of %r. Its tokens are not metered.", tenant)
        self._count(tenant, usage or Usage())

    async def _await_end(self, url: str, pins: Pins) -> Usage | None:
        pause, deadline, silence = _FIRST_PAUSE, Deadline(_MOST_SECONDS), Deadline(_SILENT_SECONDS)
        while deadline.left and silence.left:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            with contextlib.suppress(httpx2.HTTPError, *NONSENSE):
                answer = await self._client.get(url, timeout=_SILENT_SECONDS)
                if answer.status_code == 404:  # As when the server has started again.
                    break
                if (response := answer.json())["status"] not in ("queued", "in_progress"):
                    return self._usage(response, pins) if response.get("usage") else None
                silence.renew()
        return None

    def _usage(self, response: Json, pins: Pins) -> Usage:
        prompt, cached, output = Responses().read(response["usage"])
        made, _ = sort_pins(pins, said_by_plugin(response), self._rule.round(prompt - 1))
        return Usage.of(prompt, self._rule.round(cached or 0), made, output)
