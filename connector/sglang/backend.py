"""SGLang's storage interface. It raises only while it is being attached: after that, a fault is a miss."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult
from sglang.srt.observability.metrics_collector import StorageMetrics

from tierkv.connector.announcement import announce
from tierkv.connector.sglang.hits import leading, restorable
from tierkv.connector.sglang.identity import engine_identity, rank_folder
from tierkv.connector.sglang.options import Options
from tierkv.connector.sglang.pages import Pages
from tierkv.connector.sglang.pools import Pool
from tierkv.connector.sglang.refusals import check_engine
from tierkv.connector.sglang.weight_updates import watch_weights, weights_changed
from tierkv.daemon.member import subfolders
from tierkv.daemon.store import DaemonStore
from tierkv.results import Stats
from tierkv.settings import is_url

_log = logging.getLogger("tierkv")
_KV = "kv"
_Result = TypeVar("_Result")


class TierKVStorage(HiCacheStorage):
    # MLA's ranks hold equal pages, and SGLang would have only the first write them. No other could read its folder.
    requires_rank_local_backup = True

    def __init__(self, config: Any, factory_keywords: object = None) -> None:
        follows = config.tp_rank or config.pp_rank or config.attn_cp_rank  # It sees the first rank's requests again.
        self._options = Options.parse(config.extra_config | ({"trace": None} if follows else {}))
        check_engine(config)
        watch_weights()
        self._identity = engine_identity(config, self._options.fingerprint)
        settings, self._share = self._options.settings, rank_folder(config)
        self.folder = None if is_url(settings.path) else next(iter(subfolders(settings, self._share) or ()), None)
        self._pools: dict[str, Pool] = {}
        self._pages: Pages | None = None
        self._warned: set[str] = set()
        self._has_announced = False
        # The controller looks here, once the back end is built, to choose the calls that work in its pool.
        config.extra_config.setdefault("interface_v1", 1)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: object) -> None:
        name = str(host_pool_name)
        if name in self._pools and self._pools[name].host is host_pool:
            return
        self._pools[name] = Pool(name, host_pool, self.mem_pool_host.page_size)
        if self._pages:  # A late pool, such as a draft model's. A store's layout is fixed, so it needs a new store.
            self.on_host_pools_registered()

    def on_host_pools_registered(self) -> None:
        self.close()
        pools = {name: self._pools[name] for name in sorted(self._pools, key=lambda name: (name != _KV, name))}
        self._pages = Pages(pools, self._identity, self._options, self._share)
        if not self._has_announced:
            self._has_announced, store = True, self._pages.store
            announce(
                "load and store", store.layout, self._options.settings, isinstance(store, DaemonStore), store.stats
            )

    def _warn_once(self, topic: str, message: str, trace: bool = False) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning(message, exc_info=trace)

    def _guarded(self, miss: _Result, call: Callable[[Pages], _Result]) -> _Result:
        if (pages := self._pages) is None:
            return miss
        try:
            if not weights_changed():
                return call(pages)
            self._warn_once("weights", "The weights were updated. tierkv stores and finds nothing until a restart.")
        except Exception as error:
            self._warn_once(type(error).__name__, "A call from SGLang failed, and counts as a miss.", trace=True)
        return miss

    def _load(self, name: str, keys: list[str], indices: torch.Tensor | None) -> list[bool]:
        return _first(self._guarded(0, lambda pages: pages.load(name, keys, indices)), keys)

    def _save(self, name: str, keys: list[str], indices: torch.Tensor | None, info: Any, linked: bool) -> list[bool]:
        before = getattr(info, "prefix_keys", None)
        if before is None:
            self._warn_once(
                "prefix_keys",
                "SGLang does not say what these pages follow, so a full disk may drop a prompt's head before its "
                'tail. Add "hicache_storage_pass_prefix_keys": true to the extra config.',
            )
        after = before[-1] if before else None
        return _first(self._guarded(0, lambda pages: pages.save(name, keys, indices, after, linked)), keys)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._guarded(0, lambda pages: leading(pages.has(_KV, keys)))

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._load(_KV, keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._save(_KV, keys, host_indices, extra_info, linked=True)

    def batch_exists_v2(self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: Any = None) -> Any:
        return self._guarded(PoolTransferResult.empty(), lambda p: restorable(keys, pool_transfers or [], p.has))

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return _by_pool(transfers, lambda t: self._load(t.name, t.keys or [], t.host_indices))

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        def save(transfer: Any) -> list[bool]:
            linked = transfer.hit_policy == PoolHitPolicy.ALL_PAGES
            return self._save(transfer.name, transfer.keys or [], transfer.host_indices, extra_info, linked)

        return _by_pool(transfers, save)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get(
        self, keys: list[str], target_locations: list[torch.Tensor] | None = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        def get(pages: Pages) -> list[torch.Tensor]:
            pool = pages.pools[_KV]
            flats = target_locations or [pool.blank() for _ in keys]
            return flats[: pages.get(_KV, keys, [pool.as_block(flat) for flat in flats])]

        found = self._guarded(list[torch.Tensor](), get)
        return [*found, *[None] * (len(keys) - len(found))]

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> torch.Tensor | None:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        def put(pages: Pages) -> int:
            return pages.put(_KV, keys, [pages.pools[_KV].as_block(value) for value in values], None, linked=True)

        return self._guarded(0, put) == len(keys)

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> bool:
        """Empties the folder, or takes its own pages out of what others share. False if not confirmed."""
        if (pages := self._pages) is None:
            return False
        try:
            if self._options.is_shared:
                pages.store.delete(model=pages.store.layout.model)
            else:
                pages.store.delete(everything=True)
        except Exception:
            _log.exception("The cache was not cleared in every tier, so its pages may come back.")
            return False
        return True

    def get_stats(self) -> Any:
        """SGLang calls this on every step of its scheduler, so it takes no lock."""
        if (pages := self._pages) is None:
            return None
        (read, read_speeds), (written, write_speeds) = pages.reads.take(), pages.writes.take()
        return StorageMetrics(
            prefetch_pgs=read, prefetch_bandwidth=read_speeds, backup_pgs=written, backup_bandwidth=write_speeds
        )

    def stats(self) -> Stats | None:
        """The store's own counts, or the service's, while it is open."""
        return self._pages.store.stats() if self._pages else None

    def close(self) -> None:
        pages, self._pages = self._pages, None
        if pages:
            try:
                pages.store.close(self._options.settings.timeout)
            except Exception:
                _log.exception("The cache did not close cleanly.")


def _first(count: int, keys: list[str]) -> list[bool]:
    return [number < count for number in range(len(keys))]


def _by_pool(transfers: list[Any], move: Callable[[Any], list[bool]]) -> dict[str, list[bool]]:
    """A pool may come in several transfers, and a later one must not hide an earlier one's failure."""
    results: dict[str, list[bool]] = {}
    for transfer in transfers:
        results.setdefault(transfer.name, []).extend(move(transfer))
    return results
