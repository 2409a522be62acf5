"""Registers the CPU backend `standin`, whose operations torch records in nccl2's buffer."""

import torch.distributed as dist
from torch._C._distributed_c10d import Backend


class GlooNamedNccl2(Backend):
    def __init__(self, store, rank, world_size, timeout):
        super().__init__(rank, world_size)
        self.gloo = dist.ProcessGroupGloo(store, rank, world_size, timeout)

    def getBackendName(self):
        return "nccl2"

    def allreduce(self, tensors, options):
        return self.gloo.allreduce(tensors, options)

    def barrier(self, options):
        return self.gloo.barrier(options)


dist.Backend.register_backend("standin", GlooNamedNccl2, devices=["cpu"])
