"""The engine's side of a test: where its tensors live, and how a store is opened for it."""

import torch

from tests.support.audit import audit_idle
from tests.support.late_device import POISON, LateDevice
from tierkv import KVStore


class CpuRig:
    """No device: the host tier is the top one."""

    has_device = False

    def __init__(self):
        self.stores, self._poisoned = [], []

    def open(self, layout, path=None, **settings):
        store = KVStore(layout, path, **self.settings(), **settings)
        self.stores.append(store)
        self.poison_free_pages(store)
        return store

    def settings(self):
        return {}

    def poison_free_pages(self, store):
        """Anything that reads a page after its release then gets garbage at once, not just now and then."""
        core = store._core
        for tier in core.directory.tiers.memory:
            memory = core.gpu.pages if tier is core.directory.tiers.gpu else core.arena.tensor

            def free(page, cost, pool=tier.pages, real=tier.pages.free, memory=memory):
                for span in pool.spans(page, cost):
                    memory[span.offset : span.end] = POISON
                real(page, cost)

            tier.pages.free = free
            self._poisoned.append(tier.pages)

    def to_device(self, tensor):
        return tensor.clone()

    def to_host(self, tensor):
        return tensor.clone()

    def compute(self, operation):
        operation()

    def finish(self):
        """Audits and closes every store that is still open."""
        try:
            for store in self.stores:
                if store._core:
                    audit_idle(store)
        finally:
            for store in self.stores:
                store.close(timeout=10)
            # Else the arenas would wait for the collector, and merge into one mapping that is too large to fork.
            while self._poisoned:
                del self._poisoned.pop().free


class LateRig(CpuRig):
    has_device = True

    def __init__(self, seed=0):
        super().__init__()
        self.device = LateDevice(seed)

    def settings(self):
        return {"_device": self.device}

    def to_device(self, tensor):
        """Like the output of a kernel, the result has its values only when the compute stream gets there."""
        result = self.device.empty(max(tensor.nbytes, 4))[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        values = tensor.clone()
        self.compute(lambda: result.copy_(values))
        return result

    def to_host(self, tensor):
        copies = []
        self.device.compute(lambda: copies.append(tensor.clone()), blocking=True)
        return copies[0]

    def compute(self, operation):
        self.device.compute(operation, blocking=False)

    def finish(self):
        super().finish()
        assert self.device.violations == []
        assert (self.device.registered, self.device.events, list(self.device.streams)) == ({}, {}, [0])


class CudaRig(CpuRig):
    has_device = True

    def settings(self):
        return {"device": "cuda"}

    def poison_free_pages(self, store):
        """Not here: the poisoning would itself be CUDA work from the disk's threads."""

    def to_device(self, tensor):
        values = tensor.cuda()
        result = torch.empty_like(values)
        self.compute(lambda: result.copy_(values))
        return result

    def to_host(self, tensor):
        return tensor.cpu()

    def compute(self, operation):
        torch.cuda._sleep(200_000)  # Keeps the compute stream behind the host, as a real model does.
        operation()
