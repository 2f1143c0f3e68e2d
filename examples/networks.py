"""Networks written from scratch, with names and layouts of their own, for porting weights into."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, heads, fused, activation):
        super().__init__()
        self.heads, self.fused = heads, fused
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        if fused:
            self.qkv = nn.Linear(width, 3 * width)
        else:
            self.key, self.query, self.value = (nn.Linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, width)
        self.up, self.act, self.down = (
            nn.Linear(width, 4 * width),
            activation,
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        h = self.before_attention(x)
        if self.fused:
            q, k, v = self.qkv(h).chunk(3, -1)
        else:
            k, q, v = self.key(h), self.query(h), self.value(h)
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.up(self.before_mlp(x))))


class GPT(nn.Module):
    """GPT-2 with `nn.Linear`; the defaults are distilgpt2's sizes."""

    def __init__(self, vocabulary=50257, positions=1024, width=768, depth=6, heads=12, fused=False):
        super().__init__()
        self.tok, self.pos = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        blocks = (Block(width, heads, fused, nn.GELU("tanh")) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks)
        self.final, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tok.weight

    def forward(self, tokens):
        x = self.pos(torch.arange(tokens.shape[1])) + self.tok(tokens)
        return self.head(self.final(self.blocks(x)))


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.skip = (
            convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()
        )
        self.narrow, self.mix = convolution(inputs, width, 1), convolution(width, width, 3, stride)
        self.widen = convolution(width, 4 * width, 1)

    def forward(self, x):
        return (self.skip(x) + self.widen(self.mix(self.narrow(x).relu()).relu())).relu()


class ResNet50(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        self.stem, self.stages, inputs = convolution(3, 64, 7, 2), nn.Sequential(), 64
        for n, depth in enumerate((3, 4, 6, 3)):
            width, stage = 64 * 2**n, nn.Sequential()
            for block in range(depth):
                stage.append(Bottleneck(inputs, width, 2 if n and not block else 1))
                inputs = 4 * width
            self.stages.append(stage)
        self.fc = nn.Linear(inputs, classes)

    def forward(self, images):
        x = functional.max_pool2d(self.stem(images).relu(), 3, 2, 1)
        return self.fc(self.stages(x).mean((2, 3)))
