"""What every rank runs, of calls that look alike on all ranks and are not."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from spreading import TOKENS, assert_alike, only, stops_all, twins
from torch import distributed, nn

import retouch as rt

rank, size = distributed.get_rank, distributed.get_world_size


@only("fsdp", "tp")
def case_different_tensors_are_not_gathered_together(way):
    plain, model = twins(way, width=6, hidden=6)
    w, name = rt.weights(model), "mlp.2.bias" if rank() else "mlp.0.bias"
    with stops_all(model, f"out of step.*gathering {name}"):
        w[name].full_tensor()
    with stops_all(model, "out of step"):
        w.at[:, rank()]["mlp.0.weight"].full_tensor()
    assert_alike(model, plain)


@only("fsdp")
def case_other_ways_to_save_a_sharded_snapshot_are_refused(way, folder):
    plain, model = twins(way)
    best = rt.snapshot(model)
    with pytest.raises(dcp.CheckpointException, match=r"rt\.save"):
        dcp.save(dict(best), checkpoint_id=folder / "refused")
    if rank() == 0:
        with pytest.raises(rt.RetouchError, match=r"rt\.save"):
            pickle.dumps(dict(best))
    rt.save(best, folder / "best.pt")
    assert not rt.diff(folder / "best.pt", plain)


@only("ddp", "fsdp", "tp")
def case_an_edit_in_place_of_different_rows_is_refused(way):
    plain, model = twins(way)
    w = rt.weights(model)
    with stops_all(model, "different values"):
        w["mlp.0.weight"][4 + rank()].zero_()
    with stops_all(model, "different values"):
        w["mlp.0.weight"][4 + rank()].mul_(2)
    with stops_all(model, "different values"):
        w["mlp.0.weight"][4 + rank()][0] = 1
    for w in map(rt.weights, (plain, model)):
        w["mlp.0.weight"][4].zero_()
    assert_alike(model, plain)


@only("ddp")
def case_gradients_that_ddp_has_not_averaged_are_refused(way):
    plain, model = twins(way, vocabulary=700, width=100)
    w = rt.weights(model)
    for context, through in (model.no_sync, model), (nullcontext, model.module):
        model.zero_grad()
        with context():
            through(TOKENS[:, rank() :]).sum().backward()
        with stops_all(model, "gradients differ"):
            w -= 0.1 * w.grad
        with stops_all(model, "gradients differ"):
            w.each["emb.weight"] = rt.where(w.grad > 0, w, 0)
        w.grad *= 0.5  # what each has so far may be scaled
    assert_alike(model, plain)


@only("ddp")
def case_a_gradient_that_differs_in_few_places_is_refused(way):
    for sparse in False, True:
        plain = nn.Embedding(700, 100, sparse=sparse)
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
        w, row = rt.weights(model), torch.tensor(600 + rank())
        model.module(row).sum().backward()
        with stops_all(model, "gradients differ"):
            w -= w.grad
        model.zero_grad()
        with model.no_sync():
            model(row)[50].backward()
        with stops_all(model, "gradients differ"):
            w -= w.grad
        model.zero_grad()
        model(row).sum().backward()
        w -= size() * w.grad
        plain.weight.data[600 : 600 + size()] -= 1
        assert model(row).equal(plain(row))
