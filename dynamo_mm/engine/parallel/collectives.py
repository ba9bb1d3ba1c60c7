"""The torch.distributed group of one worker's ranks."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# One rank may load long after another. Probes notice a dead or frozen rank, and idle ranks wait
# on a socket, so no collective is ever left open between requests.
PATIENCE = timedelta(hours=1)


class Collectives:
    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, address: str
    ) -> None:
        """Blocks until all ranks have come. gloo listens on `address`, which must be numeric."""
        self.rank = rank
        self.size = size
        self.device = device
        self.store = store
        self.address = address
        backend: Any
        if device.type == "cuda":
            if address.startswith("127."):
                os.environ["NCCL_SOCKET_IFNAME"] = "lo"
                os.environ["NCCL_IB_DISABLE"] = "1"
            # Its monitor would poll the store every second.
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
            torch.cuda.set_device(device)
            self.name, backend = "NCCL", dist.ProcessGroupNCCL
            options = backend.Options()
        else:
            self.name, backend = "gloo", dist.ProcessGroupGloo
            options = backend._Options()
            # The default device would look up this host's name, and listen there.
            options._devices = [backend.create_device(hostname=address)]
        options._timeout = PATIENCE
        self._group = backend(store, rank, size, options)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        values = values.contiguous()
        self._group.allreduce([values]).wait()
        return values

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        everyone = values.new_empty(self.size, *values.shape)
        self._group.allgather([list(everyone)], [values.contiguous()]).wait()
        return everyone

    def least(self, count: int) -> int:
        return int(self.gather(torch.tensor([count], device=self.device)).min())

    def broadcast(self, values: torch.Tensor) -> torch.Tensor:
        """Rank 0's values replace the others', which must be contiguous."""
        self._group.broadcast([values]).wait()
        return values
