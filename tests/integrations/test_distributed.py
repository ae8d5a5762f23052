"""DistributedDataParallel and FSDP in real processes: two over gloo on the CPU, or one on the GPU."""

import time

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import ostinato
from support.models import DEVICE, OURS, assert_close, draw, draw_masks, loss_of, tagger


def sharded(model):
    mesh = init_device_mesh(DEVICE, (distributed.get_world_size(),))
    fully_shard(model.rnn, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def flat_sharded(model):
    return FullyShardedDataParallel(model, device_id=torch.device(DEVICE, 0 if DEVICE == "cuda" else None))


def trained_outputs(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(2):
        optimizer.zero_grad()
        (sum(loss_of(model(x, **masks)) for x, masks in batches) / len(batches)).backward()
        optimizer.step()
    torch.manual_seed(2)
    return model(draw())


def worker(rank, size, file):
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo", f"file://{file}", rank=rank, world_size=size)
    batches = [(draw(), draw_masks()) for _ in range(size)]
    with ostinato.algorithm(OURS):
        want = trained_outputs(tagger(), batches)
        for wrap in (DistributedDataParallel, sharded, flat_sharded):
            assert_close(trained_outputs(wrap(tagger()), batches[rank : rank + 1]), want)
    distributed.destroy_process_group()
    time.sleep(0.5)  # for gloo's threads, as in the example


def test_each_wrapper_trains_as_one_process_does(tmp_path):
    size = 1 if DEVICE == "cuda" else 2
    torch.multiprocessing.spawn(worker, (size, tmp_path / "rendezvous"), size)
