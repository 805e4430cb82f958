"""The process group for data-parallel training under `torchrun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True, slots=True)
class ProcessGroup:
    """This process's rank among the training processes. The default is a single process."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        if not distributed.is_torchelastic_launched():
            return cls()
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def select_device(self, device: torch.device) -> torch.device:
        """Return GPU `local_rank` in multi-process CUDA training, and otherwise `device`."""
        is_multi_gpu = device.type == "cuda" and self.size > 1
        return torch.device("cuda", self.local_rank) if is_multi_gpu else device

    @contextmanager
    def open_connection(self, device: torch.device) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def broadcast_value[T](self, value: T) -> T:
        """Return the main process's `value` in every process, without a shared file system."""
        objects = [value]
        if self.size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Wrap `module` so that its gradients are averaged over the group."""
        return DistributedDataParallel(module) if self.size > 1 else module


SINGLE_PROCESS = ProcessGroup()
