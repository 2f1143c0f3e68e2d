"""Edit a model that FSDP has sharded. Run: torchrun --standalone --nproc-per-node 2 sharded.py.

No rank ever holds the whole model, and the lines are those you would write for one process.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import retouch as rt

ranks = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
mesh = init_device_mesh(device, (ranks,))
path = Path(sys.argv[1] if len(sys.argv) > 1 else "sharded.safetensors")


def build(vocabulary):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(vocabulary, 64), nn.Linear(64, 64), nn.Linear(64, 3))
    for part in (*model[:2], model):
        fully_shard(part, mesh=mesh)
    rt.init(model, {"*.weight": rt.normal(std=0.1), "*.bias": 0}, seed=0, device=device)
    return model


def say(*words):
    if distributed.get_rank() == 0:
        print(*words)


@torch.no_grad()
def score(model):
    return round(model(torch.arange(1000, device=device)).std().item(), 4)


model = build(1000)
say("initialised:", score(model))
with rt.trial(model) as w:
    w += rt.normal(std=0.05)  # the same noise as in one process, whatever each rank's seed
    w.each["0.weight"].at[400:600] = 0  # rows that lie on two ranks
    say("perturbed:", score(model))
say("restored:", score(model))

rt.save(model, path)  # one ordinary file
larger = build(1024)
report = rt.load(larger, path, adapt=rt.adapt.overlap())  # each rank reads its own rows
say("with 24 more tokens:", score(larger), report.adapted)
distributed.destroy_process_group()
time.sleep(0.5)  # gloo's threads can abort an interpreter that exits while they tidy up
