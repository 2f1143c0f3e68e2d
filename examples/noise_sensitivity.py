"""Which layers of a pretrained ResNet-50 mind noise most?"""

import torch
import transformers
from torch import nn

import retouch as rt

NAME = "microsoft/resnet-50"


def add_noise(weights, level, seed):
    weights += rt.normal(std=level * weights.std(), seed=seed)


@torch.no_grad()
def main(path="noise_sensitivity.png", levels=(0.03, 0.1, 0.3), repeats=2):
    model = transformers.ResNetForImageClassification.from_pretrained(NAME)
    # Smooth random images stand in for a validation set; use your own.
    coarse = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = nn.functional.interpolate(coarse, 64, mode="bicubic")
    clean = model(images).logits

    def error(model):
        return (model(images).logits - clean).norm() / clean.norm()

    result = rt.sweep(model, error, add_noise, each=nn.Conv2d, levels=levels, repeats=repeats)
    result.plot().figure.savefig(path)
    return result


if __name__ == "__main__":
    print(main())
