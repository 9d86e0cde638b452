"""Responses that vLLM makes in the background. No client need come back for one, so the gateway asks for its usage."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence

import httpx2

from tierkv.clock import Deadline
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.chat import Keep, RefusedError, Rule, Usage
from tierkv.service.gateway.upstream.dialects import Responses
from tierkv.service.gateway.upstream.servers import NONSENSE

_log = logging.getLogger("tierkv")
_MOST_OF_A_TENANT = 256
_FIRST_PAUSE, _LONGEST_PAUSE, _ASK_SECONDS, _MOST_SECONDS = 0.25, 10, 30, 3600
_Pins = Sequence[tuple[int | None, Keep]]


class Background:
    """`count` gets a tenant and a usage, once for each response that is followed."""

    def __init__(self, client: httpx2.AsyncClient, rule: Rule, count: Callable[[str, Usage], None]) -> None:
        self._client, self._rule, self._count = client, rule, count
        self._following: dict[str, set[asyncio.Task[None]]] = {}

    def check_room(self, tenant: str) -> None:
        if len(self._following.get(tenant, ())) >= _MOST_OF_A_TENANT:
            raise RefusedError(f"At most {_MOST_OF_A_TENANT} responses may run in the background.", status=429)

    def follow(self, url: str, tenant: str, pins: _Pins) -> None:
        tasks = self._following.setdefault(tenant, set())
        tasks.add(task := asyncio.create_task(self._follow(url, tenant, pins)))
        task.add_done_callback(tasks.discard)

    async def _follow(self, url: str, tenant: str, pins: _Pins) -> None:
        pause, deadline, usage = _FIRST_PAUSE, Deadline(_MOST_SECONDS), None
        while usage is None and deadline.left:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            with contextlib.suppress(httpx2.HTTPError, *NONSENSE):
                response = await self._client.get(url, timeout=_ASK_SECONDS)
                if response.status_code == 404:  # The server has started again.
                    break
                usage = self._usage(response.json(), pins)
        if usage is None:
            _log.warning("vLLM gave no end to a background response of tenant %r. Its tokens are not metered.", tenant)
        self._count(tenant, usage or Usage())

    def _usage(self, response: Json, pins: _Pins) -> Usage | None:
        """None while it runs. vLLM gives no usage for one that was cancelled."""
        if response["status"] in ("queued", "in_progress"):
            return None
        if not response.get("usage"):
            return Usage()
        prompt, cached, output = Responses().read(response["usage"])
        whole = self._rule.round(prompt - 1)
        made = [(min(tokens or whole, whole), keep) for tokens, keep in pins]
        return Usage.of(prompt, self._rule.round(cached or 0), made, output)
