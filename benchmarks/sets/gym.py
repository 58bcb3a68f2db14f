"""The masks of attention-gym 0.0.17 as they are, on 16 heads of 128. It needs `attn-gym`."""

import importlib.util
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.case import Cases, Setup, Workload
from benchmarks.problem import Problem
from benchmarks.sets.masks import contenders
from benchmarks.variants import Variant

_HEADS = 16
#: These two build a tensor, or their block mask does, that would be too large at 16,384 tokens.
_SHORTER = ("jetspec-tree", "top-8-blocks")


def _masks(gym: Any, setup: Setup, length: int) -> dict[str, Callable[[], Any]]:
    size, side, device = setup.size, math.isqrt(length), setup.device
    near = 13 if setup.on_gpu else 3
    cuts = sorted(random.Random(0).sample(range(1, length), 11))
    offsets = setup.indices([0, *cuts, length])
    tile = max(side // 16, 2)

    def top_blocks() -> Any:
        blocks = length // size(128)
        order = torch.rand(1, _HEADS, blocks, blocks, device=device).argsort()
        return gym.generate_vsa_mask_mod(order[..., :8].int().contiguous(), size(128))

    def tree() -> Any:
        parents = [(node - 1) // 2 for node in range(length)]
        ancestors = gym.build_tree_ancestor_matrix(parents, device)
        return gym.generate_jetspec_tree_causal_mask_mod(0, ancestors)

    return {
        "causal": lambda: gym.causal_mask,
        "sliding-window": lambda: gym.generate_sliding_window(size(1024)),
        "dilated-window": lambda: gym.generate_dilated_sliding_window(size(1024), 2),
        "global-window": lambda: gym.generate_global_sliding_window(
            size(512), torch.arange(length, device=device) % size(4096) == 0
        ),
        "prefix": lambda: gym.generate_prefix_lm_mask(size(2048)),
        "documents": lambda: gym.generate_doc_mask_mod(gym.causal_mask, offsets),
        "packed-documents": lambda: gym.generate_packed_causal_doc_mask_mod(offsets),
        "shared-prefix": lambda: gym.generate_shared_prefix_mask_mod(
            offsets, setup.indices([n // 4 * 4 for n in range(12)])
        ),
        "batchified": lambda: gym.batchify_mask_mod(gym.causal_mask, size(2048)),
        "block-diffusion": lambda: gym.generate_block_diffusion_mask(length // 2, size(32)),
        "flamingo": lambda: gym.generate_vision_cross_attention_mask_mod(
            torch.stack([offsets[:-1:3], offsets[3::3]], dim=1), length // 4
        ),
        "jetspec-training": lambda: gym.generate_jetspec_training_mask_mod(size(2048), size(16)),
        "jetspec-tree": tree,
        "natten": lambda: gym.generate_natten(side, side, near, near),
        "tiled-natten": lambda: gym.generate_tiled_natten(side, side, near, near, tile, tile),
        "morton-natten": lambda: gym.generate_morton_natten(side, side, near, near),
        "sliding-tile-2d": lambda: gym.generate_sta_mask_mod_2d(
            (side, side), (6 * tile, 3 * tile), (2 * tile, tile)
        ),
        "sliding-tile-3d": lambda: gym.generate_sta_mask_mod_3d(
            (16, side // 4, side // 4), (12, 3 * tile, 3 * tile), (4, tile, tile)
        ),
        "spatial-head": lambda: gym.generate_spatial_head_mask_mod(size(226), 12, size(1350)),
        "temporal-head": lambda: gym.generate_temporal_head_mask_mod(size(226), 12, size(1350)),
        "top-8-blocks": top_blocks,
    }


def _workload(gym: Any, name: str, setup: Setup) -> Workload:
    length = setup.size(8192 if name in _SHORTER else 16384)
    mask_mod = _masks(gym, setup, length)[name]()
    variant = Variant(mask_mod=mask_mod, traced=True, mask_is_by_head=name == "top-8-blocks")
    problem = Problem.random(setup, [length], [length], variant, (_HEADS, _HEADS))
    return Workload(contenders(problem), flops=problem.flops)


def cases() -> Cases:
    if importlib.util.find_spec("attn_gym") is None:
        print("The set gym is left out: pip install --no-deps attn-gym==0.0.17")
        return {}
    gym = importlib.import_module("attn_gym.masks")
    names = _masks(gym, Setup(torch.device("cpu")), 64)
    return {name: partial(_workload, gym, name) for name in names}
