"""Class statistics under `torch.distributed`."""

import torch
from torch import distributed as dist

import fourierdg as fdg


def create_batch():
    return torch.randn(11, 4, generator=torch.Generator().manual_seed(0)), torch.arange(11) % 3


def run_rank(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    criterion = fdg.MGFALoss(3, 4)
    features, y = (tensor.split([7, 4])[rank] for tensor in create_batch())  # the ranks' batch sizes differ
    criterion(features, torch.nn.Linear(4, 3), y, 1.0).backward()
    torch.save(criterion.state_dict(), directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_class_statistics_agree_across_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = fdg.MGFALoss(3, 4)
    expected.stats.update(*create_batch())
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected.state_dict())
