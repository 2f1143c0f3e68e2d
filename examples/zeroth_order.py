"""Training without gradients. A direction is a seed, so it is never stored."""

import torch
from digits import accuracy, loss, network

import retouch as rt


@torch.no_grad()
def main(steps=1500, size=1e-3, lr=0.015):
    model = network(width=16)
    w, before = rt.weights(model), accuracy(model)
    for seed in range(steps):
        losses = []
        for sign in 1, -1:
            with rt.trial(w):
                w += sign * size * rt.normal(seed=seed)
                losses.append(loss(model).item())
        w -= lr * (losses[0] - losses[1]) / (2 * size) * rt.normal(seed=seed)
    return {"before": before, "after": accuracy(model)}


if __name__ == "__main__":
    print(main())
