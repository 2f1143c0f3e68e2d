"""A small task that needs no download: digits of a seven-segment display, under heavy noise."""

import torch
from torch import nn
from torch.nn import functional

SEGMENTS = "abcdef bc abdeg abcdg bcfg acdfg acdefg abc abcdefg abcdfg"
CLEAN = torch.tensor([[float(s in digit) for s in "abcdefg"] for digit in SEGMENTS.split()])


def sample(n, seed, digits=range(10), noise=0.25):
    generator, digits = torch.Generator().manual_seed(seed), torch.tensor(digits)
    labels = digits[torch.randint(len(digits), (n,), generator=generator)]
    return CLEAN[labels] + noise * torch.randn(n, 7, generator=generator), labels


TRAIN, TEST = sample(512, seed=1), sample(2000, seed=2)


def network(width=32, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(7, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def loss(model, data=TRAIN):
    inputs, labels = data
    return functional.cross_entropy(model(inputs.to(next(model.parameters()).dtype)), labels)


def accuracy(model, data=TEST):
    inputs, labels = data
    scores = model(inputs.to(next(model.parameters()).dtype))
    return (scores.argmax(1) == labels).float().mean().item()


def train(model, steps=150, data=TRAIN, lr=0.01):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, data).backward()
        optimizer.step()
    return model
