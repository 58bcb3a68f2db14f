"""What Treadle is timed against. All of it comes with PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.case import Contender, Options, Run, Setup
from benchmarks.problem import Problem
from benchmarks.variants import CAUSAL

NAMES: tuple[str, ...] = (
    "cudnn",
    "fa2",
    "flex",
    "sdpa",
    "sdpa-no-cudnn",
    "eager",
    "read",
    "copy",
    "inductor",
)
NAMES += ("block-mask", "compiled-block-mask")


def _heads_first(problem: Problem, attend: Callable[..., Any]) -> Run:
    q, k, v = (problem.dense(x).transpose(1, 2) for x in (problem.q, problem.k, problem.v))
    return Run(
        partial(attend, q, k, v, enable_gqa=q.shape[1] != k.shape[1]),
        lambda out: problem.error(out.transpose(1, 2)),
    )


def sdpa(problem: Problem) -> Run:
    """With the back end that PyTorch picks."""
    causal, bias = problem.variant is CAUSAL, problem.variant.arguments.get("bias")
    attend = partial(scaled_dot_product_attention, attn_mask=bias, is_causal=causal)
    return _heads_first(problem, attend)


def _sdpa_backend(problem: Problem, backend: SDPBackend, options: Options) -> Run:
    run = sdpa(problem)

    def call() -> Any:
        with sdpa_kernel(backend if problem.setup.on_gpu else SDPBackend.MATH):
            return run.call()

    return Run(call, run.error)


def fixed_kernels(problem: Problem) -> dict[str, Contender]:
    """cuDNN and FlashAttention-2, for full or causal attention on a dense problem."""
    return {
        "cudnn": partial(_sdpa_backend, problem, SDPBackend.CUDNN_ATTENTION),
        "fa2": partial(_sdpa_backend, problem, SDPBackend.FLASH_ATTENTION),
    }


def block_mask(problem: Problem, compiled: bool, options: Options) -> Run:
    """FlexAttention's preparation."""
    from torch.nn.attention.flex_attention import create_block_mask

    create: Callable[..., Any] = create_block_mask
    if compiled and problem.setup.on_gpu:
        torch.compiler.reset()
        create = torch.compile(create_block_mask, dynamic=False)
    heads = problem.q.shape[1] if problem.variant.mask_is_by_head else None
    lengths = problem.q_lens[0], problem.kv_lens[0]
    call = partial(create, problem.variant.mask_mod, None, heads, *lengths, problem.setup.device)
    return Run(call, lambda mask: float(mask.seq_lengths != lengths), does_the_work=False)


def flex(problem: Problem, options: Options) -> Run:
    """FlexAttention. Its block mask is built here, outside the timed call."""
    from torch.nn.attention.flex_attention import flex_attention

    variant = problem.variant
    mask = block_mask(problem, False, options).call() if variant.mask_mod else None
    attend: Callable[..., Any] = flex_attention
    if problem.setup.on_gpu:
        # Past a few recompiles of one function, torch.compile silently runs it eagerly.
        torch.compiler.reset()
        attend = torch.compile(flex_attention, dynamic=False)
        if any(getattr(x, "requires_grad", False) for x in variant.arguments.values()):
            # With a table's gradient, its usual three stages overflow an H100's shared memory.
            attend = partial(attend, kernel_options={"bwd_num_stages": 2})
    return _heads_first(problem, partial(attend, score_mod=variant.score_mod, block_mask=mask))


def _random_words(setup: Setup, size: int) -> torch.Tensor:
    return torch.randint(1000, (size // 4,), dtype=torch.int32, device=setup.device)


def read(setup: Setup, size: int, options: Options) -> Run:
    """A kernel that does nothing but read `size` bytes."""
    words = _random_words(setup, size)
    call: Callable[[], torch.Tensor] = words.sum
    if setup.on_gpu:
        from benchmarks.read_kernel import block_sums

        call = partial(block_sums, words)
    return Run(call, lambda sums: float(sums.sum() != words.sum()))


def copy(setup: Setup, size: int, options: Options) -> Run:
    """A device copy that reads `size` bytes and writes as many."""
    words = _random_words(setup, size)
    return Run(
        partial(torch.empty_like(words).copy_, words), lambda out: float(not out.equal(words))
    )
