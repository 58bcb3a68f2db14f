"""Trains a small Llama with a learned relative bias, on the bytes of Treadle's own manual.

It trains twice from the same weights: with Treadle, and on a GPU with PyTorch's FlexAttention.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import treadle

HEAD_DIM, BYTES = 64, 256
Attention = Callable[..., Any]


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


class Layer(nn.Module):
    def __init__(self, heads: int, length: int, attention: Attention) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.heads, self.attention = (heads, heads // 2, heads // 2), attention
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 2 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(heads, length))

    def score(self, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + self.bias[h, (i - j).abs()]

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (-1, HEAD_DIM)).split(self.heads, 2)
        q, k = treadle.rope(q, k, torch.arange(x.shape[1], device=x.device))
        out = self.attention(*(each.transpose(1, 2) for each in (q, k, v)), self.score)
        x = x + self.merge(out.transpose(1, 2).flatten(2))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * value)


def train(name: str, attention: Attention, text: Tensor, settings: argparse.Namespace) -> None:
    torch.manual_seed(0)
    width = settings.heads * HEAD_DIM
    model = nn.Sequential(
        nn.Embedding(BYTES, width),
        *[Layer(settings.heads, settings.length, attention) for _ in range(settings.layers)],
        nn.RMSNorm(width),
        nn.Linear(width, BYTES, bias=False),
    ).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    windows = text.unfold(0, settings.length + 1, 1)
    losses, seconds = [], []
    for _ in range(settings.steps):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (settings.batch,))]
        with torch.autocast(text.device.type, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    shown = [*losses[: -1 : max(1, len(losses) // 8)], losses[-1]]
    print(f"{name}: {1e3 * statistics.median(seconds):.1f} ms a step; loss", end=" ")
    print(*[f"{loss:.3f}" for loss in shown])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"steps": 200, "layers": 4, "heads": 8, "batch": 4, "length": 4096}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    settings = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = torch.tensor([*b"".join(page.read_bytes() for page in pages)], device=device)

    train("Treadle", partial(treadle.flex_attention, mask_mod=causal), text, settings)
    if device == "cuda":
        mask = create_block_mask(causal, None, None, settings.length, settings.length)
        # With a table in the score, its usual three stages overflow an H100's shared memory.
        options = {"block_mask": mask, "enable_gqa": True, "kernel_options": {"num_stages": 2}}
        train("FlexAttention", partial(torch.compile(flex_attention), **options), text, settings)


if __name__ == "__main__":
    main()
