"""Snapshots, trials and diffs."""

import math
import weakref

import pytest
import torch
from helpers import Tied, mlp, normed, refused, state, unchanged
from torch import nn
from torch.nn.utils import prune

import retouch as rt
from retouch.engines import reference


def test_a_snapshot_keeps_ties_layout_and_module_types():
    model = nn.Sequential(Tied(), nn.Conv2d(2, 2, 3)).to(memory_format=torch.channels_last)
    snap = rt.snapshot(model, dtype=torch.float64, device="cpu")
    snap += 1
    assert snap["0.emb.weight"].data_ptr() == snap["0.head.weight"].data_ptr()
    assert torch.equal(snap["0.emb.weight"], model[0].emb.weight.double() + 1)
    assert snap["1.weight"].stride() == model[1].weight.stride()
    assert list(snap.each[nn.Conv2d]) == ["1.weight", "1.bias"]


def test_a_snapshot_of_a_formula():
    model = normed().bfloat16()
    w = rt.weights(model)
    scaled, mask = rt.snapshot(w * 0.3), rt.snapshot(abs(w) > 0.2)
    assert torch.equal(scaled["0.weight"], model[0].weight.float() * 0.3)
    assert torch.equal(scaled["1.running_var"], model[1].running_var)
    assert torch.equal(mask["0.weight"], model[0].weight.float().abs() > 0.2)
    assert "1.running_var" not in mask
    with pytest.raises(rt.RetouchError, match="no tensors"):
        rt.snapshot(rt.normal(seed=0))


def test_a_snapshot_widens_only_for_arithmetic_that_succeeds():
    snap = rt.snapshot(mlp().half())
    snap[...] = rt.weights(mlp().half())
    with pytest.raises(rt.RetouchError, match="shape"):
        snap += torch.ones(2, 2)
    with rt.trial(snap):
        snap *= 2
    assert snap["0.bias"].dtype == torch.float16
    snap["0.bias"] = 1
    snap["0.bias"] += 1e-4
    assert snap["0.bias"].tolist() == pytest.approx([1.0001] * 6, abs=1e-6)
    snap["2.bias"].fill_(1).lerp_(torch.zeros(3).half(), 1e-4)
    assert snap["2.bias"].tolist() == pytest.approx([0.9999] * 3, abs=1e-6)


def test_an_edited_snapshot_restores_its_new_value_not_its_old_raw_tensors(engine):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    snap, before = rt.snapshot(layer), layer.weight.detach()
    w = rt.weights(layer)
    for _ in range(3):
        w[...] = snap
        snap *= 2
    w[...] = snap
    torch.testing.assert_close(layer.weight, before * 8)


def test_trials_nest_keep_and_restore_on_any_exception():
    model = mlp()
    with unchanged(model), rt.trial(model) as outer:
        outer[...] = 1
        with rt.trial(model) as inner:
            inner += 1
            inner.keep()
        with pytest.raises(KeyboardInterrupt), rt.trial(model) as inner:  # noqa: PT012
            inner += 1
            inner.keep()
            raise KeyboardInterrupt
        assert model[0].bias.tolist() == [2] * 6
    with pytest.raises(rt.RetouchError, match="over"):
        outer.keep()


@pytest.mark.parametrize("index", [slice(2), [0, 1]])
def test_a_trial_of_a_selection_restores_only_that(index):
    model = mlp()
    w, before = rt.weights(model), model[0].bias.tolist()
    with rt.trial(w.each["0.bias"].at[index]):
        w[...] = 1
    assert model[0].bias.tolist() == before[:2] + [1] * 4
    assert model[2].bias.tolist() == [1] * 3


def test_a_trial_of_a_mapping_puts_its_entries_back():
    tensors = {"x": (original := torch.zeros(2))}
    with rt.trial(tensors) as w:
        w += 1
        tensors["x"] = torch.ones(5)
    assert tensors["x"] is original
    assert not original.any()


def test_an_interrupted_write_says_how_far_it_got_and_a_trial_undoes_it(monkeypatch):
    model, real, calls = mlp(200, 200, 200, 200), reference.write, []

    def interrupted(*job):
        calls.append(job)
        if len(calls) == 2:
            raise KeyboardInterrupt
        real(*job)

    monkeypatch.setattr(reference, "write", interrupted)
    with unchanged(model), pytest.raises(KeyboardInterrupt) as caught, rt.trial(model) as w:
        w.each["*.weight"] **= 3
    assert (
        "Written: 0.weight. Written in part or whole: 2.weight. Untouched: 4.weight"
        in caught.value.__notes__[0]
    )


@pytest.mark.parametrize(
    "dtypes", [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.float16, torch.float64)]
)
@pytest.mark.parametrize("turn", [False, True])
def test_diff_measures(dtypes, turn, engine):
    a = torch.randn(601, 503).to(dtypes[0])
    b = a.to(dtypes[1], copy=True)
    b[:150] += 0.5
    change = rt.diff({"x": a}, {"x": b.T.contiguous().T if turn else b})["x"]
    x, y = a.double().flatten(), b.double().flatten()
    assert change.share == 150 / 601
    assert change.max_abs == (y - x).abs().max().item()
    assert change.relative == pytest.approx(((y - x).norm() / x.norm()).item(), rel=1e-12)
    assert change.cosine == pytest.approx(torch.cosine_similarity(x, y, 0).item(), rel=1e-12)


def test_diff_passes_over_equal_infinities_and_reports_new_nans(engine):
    a = {"mask": torch.tensor([-math.inf, 3.0]), "x": torch.ones(40), "empty": torch.ones(0)}
    b = {"mask": torch.tensor([-math.inf, 4.0]), "x": torch.ones(40), "empty": torch.ones(0)}
    b["x"][3] = math.nan
    d = rt.diff(a, b)
    assert (d["mask"].changed, d["mask"].max_abs, d["mask"].cosine) == (1, 1, 1)
    assert math.isnan(d["x"].max_abs)
    assert d.changed == ["mask", "x"]


def test_diff_lists_added_removed_reshaped_and_retyped():
    one = torch.ones(2)
    d = rt.diff(
        {"a": one, "b": one + 1, "c": one * 3}, {"b": torch.ones(3), "c": one.half() * 3, "d": one}
    )
    assert (d.added, d.removed, d.changed) == (["d"], ["a"], [])
    assert (d.reshaped, d.retyped) == ({"b": ((2,), (3,))}, {"c": ("float32", "float16")})
    assert "reshaped (2,) -> (3,): b" in repr(d)
    with pytest.raises(KeyError, match="both sides"):
        d["a"]


def test_a_model_does_not_differ_from_its_own_state_dict():
    model = nn.Sequential(Tied(), nn.utils.weight_norm(nn.Linear(2, 2)))
    model.register_buffer("table", torch.ones(2), persistent=False)
    saved = model.state_dict()
    del saved["0.head.weight"]
    assert not rt.diff(model, saved)
    assert not rt.diff(saved, model)


def test_init_rules_and_their_order():
    model = normed()
    w = rt.weights(model)
    rules = {
        "*": 1,
        (nn.Linear, "*.weight"): rt.normal() / w.fan_in**0.5,
        "2.weight": nn.init.eye_,
        "0.bias": lambda t: t * 0 + 5,
    }
    report = rt.init(model, rules, seed=0)
    assert report.untouched == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
    assert torch.equal(model[2].weight, torch.eye(3, 6))
    assert (model[0].bias.tolist(), model[2].bias.tolist()) == ([5] * 6, [1] * 3)
    assert 0.3 < model[0].weight.std() < 0.7


def test_a_seed_makes_init_repeatable_and_spares_the_global_generator():
    def initialised(seed):
        model, rules = mlp(4, 4, 4), {"*.weight": nn.init.orthogonal_, "*.bias": rt.normal()}
        generator = torch.get_rng_state()
        rt.init(model, rules, seed=seed)
        assert torch.equal(generator, torch.get_rng_state())
        assert not torch.equal(model[0].weight, model[2].weight)
        return [entry[-1] for entry in state(model)]

    assert initialised(1) == initialised(1)
    assert not set(initialised(1)) & set(initialised(2))


def test_init_is_all_or_nothing_and_a_later_rule_wins_across_a_tie():
    model = Tied()
    with unchanged(model), pytest.raises(ValueError, match="2 dimensions"):
        rt.init(model, {"*": nn.init.xavier_uniform_})
    with refused(model, "Nearest"):
        rt.init(model, {"*.wieght": 0, "*.bias": 0})
    rt.init(model, {"emb.weight": 1, "head.weight": 2})
    assert model.emb.weight.unique().tolist() == [2]


def test_init_materialises_a_meta_model():
    with torch.device("meta"):
        model = Tied()
    parameter = model.emb.weight
    for rules in {"emb.weight": 1}, {"*": lambda t: t[0].zero_()}:
        with pytest.raises(rt.RetouchError, match=r"(?s)undefined.*head\.bias"):
            rt.init(model, rules, device="cpu")
    with pytest.raises(rt.RetouchError, match="meta"):
        rt.init(model, {"*": rt.weights(model) * 2}, device="cpu")
    with pytest.raises(rt.RetouchError, match="all of it"):
        rt.init(rt.weights(model).at[:1], {"*": 1}, device="cpu")
    assert parameter.is_meta
    rt.init(model, {"*.weight": nn.init.ones_, "*.bias": rt.uniform(1, 1)}, device="cpu")
    assert model.head.weight is model.emb.weight is parameter
    assert model(torch.tensor(0)).tolist() == [5] * 7
    assert parameter.requires_grad


@pytest.mark.parametrize(
    "move",
    [
        lambda t: t.share_memory_(),
        lambda t: t.resize_(99_999),
        lambda t: t.untyped_storage().resize_(0),
    ],
)
def test_a_trial_follows_a_storage_that_is_reallocated(move, engine):
    model = normed()
    with unchanged(model), rt.trial(model) as w:
        w += 1
        model[1].running_mean += 1
        move(model[1].running_mean)
        _ = [torch.full((6,), 7.0) for _ in range(100)]  # these take the freed memory


def test_a_snapshot_follows_a_tensor_that_is_shared_with_another_process(engine):
    model = mlp()
    w, snap = rt.weights(model), rt.snapshot(model)
    with unchanged(model):
        for _ in range(3):
            w[...] = snap
            snap["0.bias"].share_memory_()
            _ = [torch.full((6,), 7.0) for _ in range(100)]
        w[...] = snap


def shadow(model):
    doubled = model[0].weight * 2
    del model[0].weight
    model[0].weight = doubled


def rename(model):
    model.add_module("last", model[2])
    delattr(model, "2")


def widen(model):
    model[2].bias.data, model[2].out_features = torch.zeros(9), 9


@pytest.mark.parametrize(
    "change", [shadow, rename, widen, lambda m: m.pop(2), lambda m: m.requires_grad_(False)]
)
def test_a_trial_undoes_changes_of_structure(change):
    model, x = mlp(), torch.ones(4)
    w, text, expected = rt.weights(model), repr(model), model(x)
    for target in (model,) if change in (rename, widen) else (model, w.each["*"]):
        with unchanged(model), rt.trial(target):
            w *= 2
            change(model)
            assert list(w) == list(model.state_dict())
        assert torch.equal(model(x), expected)
        assert repr(model) == text
        assert all(p.requires_grad for p in model.parameters())


def test_trials_of_a_snapshot_and_of_gradients():
    layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.2)
    snap, expected = rt.snapshot(layer), layer(torch.ones(4))
    with rt.trial(snap):
        snap *= 2
    prune.l1_unstructured(layer, "weight", 0.5)
    rt.weights(layer)[...] = snap
    assert torch.equal(layer(torch.ones(4)), expected)
    layer(torch.ones(4)).sum().backward()
    with rt.trial(rt.weights(layer).grad.each[layer]) as gradients:
        gradients *= 3
        layer.zero_grad()
    assert layer.bias.grad.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda t: t.fill_(4) * 0.5, [[2, 2], [2, 2]]),
        (lambda t: 3.0, [[3, 3], [3, 3]]),
        (lambda t: t.T, [[0, 2], [1, 3]]),
        (lambda t: t.T.copy_(torch.ones(2, 2).triu()), [[1, 0], [1, 1]]),
        (lambda t: t[0, :1].zero_(), [[0, 1], [2, 3]]),
        (lambda t: t.fill_(1).norm(), [[1, 1], [1, 1]]),
    ],
)
def test_an_init_function_may_write_or_return_its_result(rule, expected):
    tensor = torch.arange(4.0).view(2, 2)
    rt.init(tensor, {"*": rule})
    assert tensor.tolist() == expected


def test_materialising_is_all_or_nothing_and_takes_recurrent_layers():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2))
    held = weakref.ref(model[1].bias_hh_l0)
    with pytest.raises(rt.RetouchError, match="still refers"):
        rt.init(model, {"*": 0}, device="cpu")
    assert all(p.is_meta for p in model.parameters())
    del held
    rt.init(model, {"*": 0}, device="cpu")
    assert not model(torch.ones(3, 2))[0].any()


def test_a_trial_restores_the_keys_of_a_parameter_dict():
    parameters = nn.ParameterDict({"a": torch.ones(2)})
    with unchanged(parameters), rt.trial(parameters):
        parameters["b"] = parameters.pop("a")
    assert list(parameters) == ["a"]


def test_a_trial_of_a_region_restores_a_computed_weight_whose_raw_tensor_is_tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.utils.weight_norm(nn.Linear(3, 3)))
    model[0].weight = model[1].weight_v
    rt.weights(model)["1.weight_g"] *= 2
    with unchanged(model), rt.trial(rt.weights(model).each["*.weight"].at[0]) as w:
        w.each["1.weight"] += 1
