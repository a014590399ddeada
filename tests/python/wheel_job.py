"""The job of wheel_test.py. Each rank pretends to have a host of its own, so the ranks talk through TLS."""

import hashlib
import os
import ssl
import sys

import torch
import torch.distributed as dist

import collectives.torch  # noqa: F401

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ.update(
    COLLECTIVES_HOST_ID=f"host-{rank}", COLLECTIVES_ENCRYPT="on", COLLECTIVES_SOCKET_IFNAME="lo"
)
dist.init_process_group("collectives", "file:///tmp/store", rank=rank, world_size=size)
tensor = torch.full([1 << 20], rank + 1.0)
dist.all_reduce(tensor)
transport = dist.group.WORLD._get_backend(torch.device("cpu")).transport
dist.destroy_process_group()

# Python's own OpenSSL works beside ours.
ssl.create_default_context()
hashlib.pbkdf2_hmac("sha256", b"password", b"salt", 1)
sys.stdout.write(f"rank {rank} got {tensor.unique().tolist()} over {transport}\n")
