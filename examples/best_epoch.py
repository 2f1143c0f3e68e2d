"""Keep the best epoch of a run that goes on to overfit."""

from digits import TEST, loss, network, sample, train

import retouch as rt


def main():
    model, few = network(), sample(40, seed=3)
    best, losses = rt.snapshot(model), []
    for _ in range(20):
        train(model, 10, few)
        losses.append(loss(model, TEST).item())
        if losses[-1] == min(losses):
            best[...] = rt.weights(model)
    rt.weights(model)[...] = best
    return {"best": min(losses), "last": losses[-1], "restored": loss(model, TEST).item()}


if __name__ == "__main__":
    print(main())
