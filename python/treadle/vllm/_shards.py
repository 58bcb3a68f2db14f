"""Decode context parallelism: some ranks share a KV head, and each caches a part of its keys.

Each rank attends to its own keys with the queries of all, and the results are then joined. A
step's new keys are in the caches by then, so prompts and decodes are alike.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group

from treadle._compose import Parameter


class Shard(NamedTuple):
    rank: int
    ranks: int
    #: The ranks take turns, with this many tokens each.
    run: int

    def coordinates(self, parameters: list[Parameter]) -> list[str]:
        """Statements that make them count in the whole request. It adds to the parameters."""
        parameters.append(Parameter("lengths", "index[batch]", None))
        parameters.append(Parameter("shard", "i32", self.rank))
        return [
            f"let k.pos = k.pos + (k.pos // {self.run} * {self.ranks - 1} + shard) * {self.run}",
            "let k.len = lengths[request]",
            "let q.pos = k.len - q.len + q.row",
        ]

    def sinks(self, heads: int) -> str:
        """A sink must count once, so each rank adds those of its own heads."""
        own = f"select(q.head // {heads} == shard, sinks[q.head % {heads}], -inf)"
        return f"weights softmax(sink = {own})"

    def most_keys(self, lengths: Tensor) -> Tensor:
        """Of each request, in whole runs. The mask must hide those past its end."""
        turn = self.ranks * self.run
        runs = (lengths + (turn - 1 - self.rank * self.run)) // turn
        return runs if self.run == 1 else runs * self.run

    def of_all_heads(self, x: Tensor, axis: int) -> Tensor:
        return get_dcp_group().all_gather(x.contiguous(), axis)

    def join(self, out: Tensor, lse: Tensor) -> Tensor:
        """From all heads on this rank's keys, to this rank's heads on all keys, in f32."""
        group = get_dcp_group()
        total = torch.logsumexp(group.all_gather(lse[None], 0), 0)
        weights = (lse - total).exp().nan_to_num(0)  # A row may see no key on any rank.
        return group.reduce_scatter(out * weights[..., None], 1)
