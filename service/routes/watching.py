"""What operators and routers read."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tierkv.client.wire import ROOT, pin_to_json
from tierkv.core.activity import BOUNDS
from tierkv.core.feed import Feed
from tierkv.service.meter import Meter
from tierkv.service.routes.asking import caller_of, hub_of
from tierkv.service.streams import Streamed

router = APIRouter(tags=["watching"])

_LINES = "application/x-ndjson"
_POLL_SECONDS, _SHOWN_PINS = 0.05, 100


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """Answers while the service takes requests. It needs no key."""
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """For Prometheus, with the admin key."""
    caller_of(request).require_admin()
    text = await hub_of(request).run(generate_latest, request.app.state.meter.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get(f"{ROOT}/stats")
async def stats(request: Request) -> dict[str, Any]:
    """The tiers, the counters and the quotas. A tenant gets only its own."""
    meter: Meter = request.app.state.meter
    return await hub_of(request).run(meter.stats, caller_of(request))


@router.get(f"{ROOT}/layouts")
async def layouts(request: Request) -> dict[str, list[dict[str, Any]]]:
    """The layouts that the key has used since the service started, the latest first. The admin gets everyone's."""
    return {"layouts": [shape.model_dump() for shape in hub_of(request).shapes(caller_of(request))]}


@router.get(f"{ROOT}/overview")
async def overview(request: Request) -> Response:
    """What the live page shows, with the admin key."""
    (caller := caller_of(request)).require_admin()
    hub, meter = hub_of(request), request.app.state.meter

    def gather() -> dict[str, Any]:
        pins = list(map(pin_to_json, hub.core.pins.soonest(_SHOWN_PINS)))
        return {"stats": meter.stats(caller), "pins": pins, "engines": hub.cache.clients.listed()}

    gathered, activity = await hub.run(gather), hub.core.activity.figures()
    reasons = {reason: count for reason, count in activity["misses"].items() if count}
    timings = {"bounds": BOUNDS, "loads": activity["load_seconds"], "stores": activity["store_seconds"]}
    counts = {"time": time.time(), "history": [*meter.history, meter.sample()], "reasons": reasons, "timings": timings}
    return JSONResponse(gathered | counts)


@router.get(f"{ROOT}/events", response_class=Response, responses={200: {"content": {_LINES: {}}}})
async def events(request: Request, follow: bool = True) -> Response:
    """A line of JSON for each stored block, then `synced`, then each change as it comes. It needs the admin key."""
    caller_of(request).require_admin()
    hub, source = hub_of(request), request.app.state.events

    async def lines(source: Feed) -> AsyncGenerator[bytes]:
        follower = await hub.run(source.follow)
        try:
            while not (follower.lost or hub.draining) and (follow or follower.unsynced >= 0):
                batch = await hub.run(source.take, follower)
                yield "".join(json.dumps(event) + "\n" for event in batch).encode()
                await asyncio.sleep(0 if batch else _POLL_SECONDS)
        finally:
            source.leave(follower)

    return Streamed(lines(source), _LINES, {"Cache-Control": "no-store"})
