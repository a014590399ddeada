"""The job of wheel_test.py. Each rank pretends to have a host of its own, so the ranks talk through TLS."""

import hashlib
import importlib
import os
import ssl
import sys

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
os.environ["COLLECTIVES_HOST_ID"] = f"host-{rank}"
os.environ.update(COLLECTIVES_ENCRYPT="on", COLLECTIVES_SOCKET_IFNAME="lo")
# The package's entry point has told PyTorch of this name.
dist.init_process_group("collectives")
tensor = torch.full([1 << 20], rank + 1.0)
dist.all_reduce(tensor)
transport = dist.group.WORLD._get_backend(torch.device("cpu")).transport

# ISA-L computes the checkpoint's parity.
checkpointer = importlib.import_module("collectives.torch").Checkpointer()
checkpointer.save(1, tensor)
restored = checkpointer.restore().state
dist.destroy_process_group()

# Python's own OpenSSL works beside ours.
ssl.create_default_context()
hashlib.pbkdf2_hmac("sha256", b"password", b"salt", 1)
sys.stdout.write(f"rank {rank} got {restored.unique().tolist()} over {transport}\n")
