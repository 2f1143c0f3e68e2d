"""GPT-2 small on a GPU beside hand-written foreach code. `python accelerator.py cpu` rehearses."""

import sys

import models
import torch
from timing import markdown, ms, race

import retouch as rt


@torch.no_grad()
def table(device, build=models.gpt2):
    model, a, b = (build().to(device) for _ in range(3))
    ours, xs, ys = (list(m.parameters()) for m in (model, a, b))
    for parameter in ours:
        parameter.grad = torch.randn_like(parameter)
    gradients, copies = [p.grad for p in ours], [torch.empty_like(p) for p in ours]
    w, x, y = map(rt.weights, (model, a, b))

    def trial():
        with rt.trial(model):
            w[...] += rt.normal(std=0.01, seed=0)

    def trial_by_hand():
        torch._foreach_copy_(copies, ours)
        torch._foreach_add_(ours, [torch.randn_like(p) for p in ours], alpha=0.01)
        torch._foreach_copy_(ours, copies)

    def deltas_by_hand():
        torch._foreach_mul_(ours, 0.5)
        torch._foreach_add_(ours, xs, alpha=0.3)
        torch._foreach_add_(ours, ys, alpha=0.2)

    def masked_by_hand():
        for p, q, r in zip(ours, xs, ys, strict=True):
            torch.where(q.abs() > r.abs(), q, p, out=p)

    def assigning(formula):
        return lambda: w.__setitem__(..., formula())

    pairs = {
        "Copy": (assigning(lambda: x), lambda: torch._foreach_copy_(ours, xs)),
        "SGD step": (
            assigning(lambda: w - 1e-6 * w.grad),
            lambda: torch._foreach_add_(ours, gradients, alpha=-1e-6),
        ),
        "Moving average": (
            assigning(lambda: w + 0.01 * (x - w)),
            lambda: torch._foreach_lerp_(ours, xs, 0.01),
        ),
        "Mean of three": (assigning(lambda: 0.5 * w + 0.3 * x + 0.2 * y), deltas_by_hand),
        "Masked injection": (assigning(lambda: rt.where(abs(x) > abs(y), x, w)), masked_by_hand),
        "Trial with Gaussian noise": (trial, trial_by_hand),
    }

    def finished(function):
        return lambda: (function(), torch.get_device_module(device).synchronize())

    timings = {label: race(*map(finished, pair)) for label, pair in pairs.items()}
    rows = [[label, ms(t.peer), ms(t.ours), f"{t.ratio:.1f}x"] for label, t in timings.items()]
    return markdown(["Work", "Peer, ms", "retouch, ms", "Ratio"], rows)


def tables(folder, wanted):
    if not (wanted("accelerator") and torch.cuda.is_available()):
        return {}
    text = f"{torch.cuda.get_device_name()}:\n\n{table('cuda')}"
    print(text)
    return {"accelerator": text}


if __name__ == "__main__":
    print(table(sys.argv[1] if len(sys.argv) > 1 else "cuda"))
