"""Archives between a file and the service."""

import contextlib
import json
import ssl
from collections.abc import AsyncIterator
from typing import Any

import aiofiles
import httpx2

from tierkv.client.transport import Transport, key_header, refusal
from tierkv.client.wire import BINARY, ROOT
from tierkv.errors import InputError, ServiceError
from tierkv.sizes import MIB

_CHUNK_BYTES, _SECONDS = 4 * MIB, 120


@contextlib.asynccontextmanager
async def _post(url: str, route: str, body: bytes | AsyncIterator[bytes]) -> AsyncIterator[httpx2.Response]:
    url, headers = Transport(url, None, _SECONDS).url, key_header(None) | {"Content-Type": BINARY}
    try:
        async with (
            httpx2.AsyncClient(timeout=_SECONDS, trust_env=False, verify=ssl.create_default_context()) as client,
            client.stream("POST", f"{url}{ROOT}{route}", content=body, headers=headers) as response,
        ):
            if response.status_code != 200:
                raise refusal(url, response.status_code, await response.aread())
            yield response
    except httpx2.HTTPError as error:
        raise ServiceError(f"No answer from the service at {url}: {error!r}") from None


async def export_to(descriptor: int, url: str, head: dict[str, Any], tokens: bytes) -> dict[str, int]:
    nbytes = 0
    async with (
        _post(url, "/export", json.dumps(head).encode() + b"\n" + tokens) as response,
        aiofiles.open(descriptor, "wb", closefd=False) as file,
    ):
        async for chunk in response.aiter_bytes(_CHUNK_BYTES):
            nbytes += await file.write(chunk)
    return {"blocks": int(response.headers.get("Tierkv-Blocks", 0)), "bytes": nbytes}


async def import_from(path: str, url: str) -> Any:
    async def chunks(file: Any) -> AsyncIterator[bytes]:
        while chunk := await file.read(_CHUNK_BYTES):
            yield chunk

    try:
        async with (
            aiofiles.open("/dev/stdin" if path == "-" else path, "rb") as file,
            _post(url, "/import", chunks(file)) as response,
        ):
            return json.loads(await response.aread())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
