"""A small Llama-shaped model, with switches that plant a fault or only change the rounding."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 64, 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        for linear in self.children():
            nn.init.normal_(linear.weight, std=linear.in_features**-0.5)


class Decoder(nn.Module):
    base, scale, causal, activation = 1e4, 0.25, True, staticmethod(F.silu)
    linear, attend = staticmethod(F.linear), staticmethod(F.scaled_dot_product_attention)

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, x):
        steps = torch.arange(0, 1, 2 * HEADS / WIDTH, device=x.device)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * self.base**-steps
        cos, sin = (f(angles).repeat(1, 2).to(x.dtype) for f in (torch.cos, torch.sin))

        def rotated(t):
            first, second = t.chunk(2, -1)
            return t * cos + torch.cat([-second, first], -1) * sin

        def apply(linear, t):
            return self.linear(t, linear.weight, linear.bias)

        for layer in self.layers:
            heads = apply(layer.qkv, norm(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
            q, k, v = heads.chunk(3, 1)
            mixed = self.attend(rotated(q), rotated(k), v, is_causal=self.causal, scale=self.scale)
            x = x + apply(layer.out, mixed.transpose(1, 2).flatten(2))
            gate, up = apply(layer.gate, norm(x)).chunk(2, -1)
            x = x + apply(layer.down, self.activation(gate) * up)
        return norm(x)


def norm(x):
    return (x.float() * x.float().square().mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype)
