"""Trains a small network, then does retouch's five jobs on it. `make demo` runs this."""

import torch
from digits import accuracy, loss, network, train
from torch import nn

import retouch as rt


def main():
    model = network()
    w, start = rt.weights(model), rt.snapshot(model)
    train(model, 1000, lr=0.002)
    trained = rt.snapshot(model)
    print(f"A network that reads noisy digits, {accuracy(model):.1%} of them rightly:\n{w}")

    def show(title, before):
        print(f"\n{title}\n{rt.diff(before, model)}\naccuracy {accuracy(model):.1%}")

    w["4.bias"] = torch.zeros(10)
    w[...] = rt.where(abs(w - start) < abs(w - start).quantile(0.3), start, w)
    show("1. Set a bias by name, and rewind the 30% of weights that moved least.", trained)
    w[...] = trained

    with rt.trial(model):
        w.each["*.weight"] += rt.normal(std=0.2, seed=0)
        show("2. Inside a trial, add noise to the weights.", trained)
    show("   After the trial, every bit is back.", trained)

    rt.init(model, {(nn.Linear, "*.weight"): nn.init.orthogonal_, "*.bias": 0}, seed=0)
    show("3. Initialise by rules.", trained)

    wider = network(width=48)
    report = rt.load(wider, trained, adapt=rt.adapt.overlap(fill="zero"))
    print(f"\n4. Load the trained weights into a wider network.\n{report}")
    print(f"accuracy {accuracy(wider):.1%}")

    before = rt.snapshot(model)
    for _ in range(300):
        model.zero_grad()
        loss(model).backward()
        w -= 0.2 * w.grad
    show("5. Train again with `w -= 0.2 * w.grad`.", before)


if __name__ == "__main__":
    main()
