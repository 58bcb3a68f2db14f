"""Scores and weights that cost more than a plain softmax."""

from dataclasses import replace

from benchmarks import peers
from benchmarks.case import Cases, Contender, Setup, Workload
from benchmarks.problem import Problem
from benchmarks.variants import CAUSAL, Variant, alibi, relative_bias, sigmoid


def _dense_bias(setup: Setup) -> Workload:
    length, heads = setup.size(4096), 16
    bias = setup.random(1, heads, length, length)
    variant = Variant({"bias": bias}, score_mod=lambda score, b, h, i, j: score + bias[0, h, i, j])
    problem = Problem.random(setup, [length] * 4, [length] * 4, variant, (heads, heads))
    cudnn = peers.fixed_kernels(problem)["cudnn"]
    return Workload({"treadle": problem.treadle, "cudnn": cudnn}, flops=problem.flops)


def _sigmoid(setup: Setup) -> Workload:
    plain = Problem.llama3(setup, CAUSAL)
    subject = replace(plain, variant=sigmoid(setup)).treadle
    return Workload({"treadle": subject, "softmax": plain.treadle}, flops=plain.flops)


def _relative_bias(setup: Setup) -> Workload:
    variant = relative_bias(setup)
    variant.arguments["table"].requires_grad_(False)
    plain = Problem.llama3(setup, CAUSAL)
    subject = replace(plain, variant=variant).treadle
    return Workload({"treadle": subject, "softmax": plain.treadle}, flops=plain.flops)


def _traced_alibi(setup: Setup) -> Workload:
    built_in = Problem.llama3(setup, alibi(setup))
    subject = replace(built_in, variant=replace(built_in.variant, arguments={}, traced=True))
    contenders: dict[str, Contender] = {"treadle": subject.treadle, "built-in": built_in.treadle}
    return Workload(contenders, flops=built_in.flops)


def cases() -> Cases:
    return {
        "dense-bias": _dense_bias,
        "relative-bias": _relative_bias,
        "sigmoid": _sigmoid,
        "traced-alibi": _traced_alibi,
    }
