"""The service as a store for engines that name their pages themselves."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from http.client import HTTPException
from typing import Any

import torch

from tierkv.client.store import RemoteStore
from tierkv.client.wire import BINARY, MAX_PAGE_BATCH, count_from_json
from tierkv.errors import InputError, ServiceError
from tierkv.keys import Slot
from tierkv.sizes import MIB

_BATCH_BYTES = 16 * MIB


def _flags(count: int, answer: dict[str, Any]) -> list[bool]:
    return [stored is True for _, stored in zip(range(count), answer["stored"], strict=True)]


class RemotePages(RemoteStore):
    """The methods of `NamedStore`. The pages belong to the API key's tenant."""

    def _batches(self, group: int, names: Sequence[str], pages: Sequence[torch.Tensor] = ()) -> Iterator[slice]:
        nbytes = self.layout.groups[group].block_bytes
        if pages and (len(pages) != len(names) or any(page.nbytes != nbytes for page in pages)):
            raise InputError(f"There must be a page of {nbytes} bytes for each of the {len(names)} names.")
        size = max(1, min(MAX_PAGE_BATCH, _BATCH_BYTES // nbytes)) if pages else MAX_PAGE_BATCH
        return (slice(first, first + size) for first in range(0, len(names), size))

    def _head(self, group: int, names: Sequence[str], **more: Any) -> dict[str, Any]:
        return {"layout": self._described, "group": group, "names": list(names), **more}

    def has_pages(self, group: int, names: Sequence[str]) -> list[bool]:
        found: list[bool] = []
        for batch in self._batches(group, names):
            read = partial(_flags, len(names[batch]))
            found += self._try("/pages/lookup", self._head(group, names[batch]), read=read) or [False] * len(
                names[batch]
            )
        return found

    def get_pages(self, group: int, names: Sequence[str], out: Sequence[torch.Tensor]) -> int:
        count, transport = 0, self._transport
        with contextlib.suppress(ServiceError):
            for batch in self._batches(group, names, out):
                if count < batch.start or transport.resting:
                    break
                with transport.stream("POST", "/pages/load", self._head(group, names[batch])) as response:
                    nbytes, length = self.layout.groups[group].block_bytes, response.length
                    if response.getheader("Content-Type") != BINARY or length is None or length % nbytes:
                        raise HTTPException("it is not a tierkv service")  # A proxy's web page must not pass for KV.
                    blocks = self._receive(response, [Slot(0, group, 0)] * len(names[batch]))
                    for page, (_, data) in zip(out[batch], blocks, strict=False):
                        page.copy_(data.view(page.dtype).view(page.shape))
                        count += 1
        return count

    def put_pages(
        self,
        group: int,
        names: Sequence[str],
        pages: Sequence[torch.Tensor],
        *,
        after: str | None = None,
        linked: bool = True,
    ) -> int:
        count = 0
        for batch in self._batches(group, names, pages):
            head = self._head(group, names[batch], after=names[count - 1] if count else after, linked=linked)
            data = [page.detach().contiguous().cpu().view(-1).view(torch.uint8).numpy().data for page in pages[batch]]
            read = partial(count_from_json, "pages", most=len(data))
            count += self._try("/pages/store", head, b"", (sum(map(len, data)), data.copy), read=read) or 0
            if count < batch.stop:
                break
        return count
