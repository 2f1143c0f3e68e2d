"""Small networks made of every awkward kind of weight. Nothing here uses retouch."""

from functools import cache

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "transposed": lambda t: t.mT.contiguous().mT,
    "gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: torch.cat([t, t])[len(t) :],
}


class Doubled(nn.Module):
    def forward(self, raw):
        return raw * 2

    def right_inverse(self, value):
        return value / 2


class Oddments(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.scale = nn.Parameter(torch.randn((), dtype=dtype))
        self.nothing = nn.Parameter(torch.empty(0, 3, dtype=dtype))
        self.fixed = nn.Parameter(torch.randn(3, dtype=dtype), requires_grad=False)
        self.register_buffer("counts", torch.randint(9, (3,)))
        self.register_buffer("allowed", torch.rand(3) < 0.7)
        self.register_buffer("table", torch.randn(3, dtype=dtype), persistent=False)

    def forward(self):
        total = self.nothing.sum(0) + self.fixed + self.counts + self.allowed + self.table
        return self.scale * total


def _pair(link):
    """Two layers, of which the second takes its weight from the first."""

    def make(linear):
        first, second = linear(), linear()
        second.weight = link(first.weight)
        second.out_features, second.in_features = second.weight.shape
        second.bias = nn.Parameter(second.weight.detach()[:, 0].clone())
        return nn.ModuleDict({"first": first, "second": second})

    return make


def _pruned(layer):
    return prune.custom_from_mask(layer, "weight", torch.rand(layer.weight.shape) < 0.6)


def _pruned_tie(linear):
    pair = _pair(lambda weight: weight)(linear)
    _pruned(pair["second"])
    return pair


def _flat(linear):
    layer = linear()
    nn.utils.vector_to_parameters(
        torch.cat([p.detach().flatten() for p in layer.parameters()]), layer.parameters()
    )
    return layer


def _conv(linear):
    return nn.Conv2d(2, 3, 2).to(linear().weight.dtype, memory_format=torch.channels_last)


PARTS = {
    "linear": lambda linear: linear(),
    "conv": _conv,
    "norm": lambda linear: nn.BatchNorm1d(3, dtype=linear().weight.dtype),
    "oddments": lambda linear: Oddments(linear().weight.dtype),
    "flat": _flat,
    "layer used twice": lambda linear: nn.ModuleDict(dict.fromkeys(["first", "second"], linear())),
    "tie": _pair(lambda weight: weight),
    "memory tie": _pair(lambda weight: nn.Parameter(weight.detach())),
    "transposed tie": _pair(lambda weight: nn.Parameter(weight.detach().T)),
    "tied rows": _pair(lambda weight: nn.Parameter(weight.detach()[1:])),
    "pruned": lambda linear: _pruned(linear()),
    "pruned tie": _pruned_tie,
    "old weight norm": lambda linear: nn.utils.weight_norm(linear()),
    "weight norm": lambda linear: parametrizations.weight_norm(linear()),
    "doubled": lambda linear: parametrize.register_parametrization(linear(), "weight", Doubled()),
}


def build(plan, seed=0):
    """A network from a list of (kind, dtype, layout, shape)."""
    torch.manual_seed(seed)
    parts = []
    for kind, dtype, layout, shape in plan:
        if layout == "gaps" and kind in ("transposed tie", "tied rows", "pruned tie"):
            layout = "offset"  # retouch may refuse to write through two views that have gaps

        def linear(dtype=dtype, layout=layout, shape=shape):
            layer = nn.Linear(*shape[::-1], dtype=dtype)
            layer.weight.data = LAYOUTS[layout](layer.weight.data)
            return layer

        parts.append(PARTS[kind](linear))
    return nn.ModuleList(parts).eval()


@cache
def _input(dtype, *shape):
    with torch.inference_mode(False):
        return torch.arange(1.0, torch.Size(shape).numel() + 1).sin().reshape(shape).to(dtype)


def forward(network):
    """Every layer's output. Inputs follow the layers' attributes, so those must stay true."""
    if isinstance(network, nn.ModuleList | nn.ModuleDict):
        return [output for part in network._modules.values() for output in forward(part)]
    if isinstance(network, Oddments):
        return [network()]
    if isinstance(network, nn.Conv2d):
        shape = 1, network.in_channels, 3, 3
    else:
        shape = 4, network.in_features if isinstance(network, nn.Linear) else network.num_features
    return [network(_input(network.bias.dtype, *shape))]
