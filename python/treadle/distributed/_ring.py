"""Queries stay, and keys come to them: in step s, a rank attends to those of the rank s behind it.

Each rank sends its own chunks, and only those that the other's queries may see. A step's transfer
starts before the kernels of the step before it.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treadle.distributed._group import Group, Transfer
from treadle.distributed._partial_results import MergedOutput, Sum
from treadle.distributed._shards import chunks_of
from treadle.distributed._variant import Block, Results, Tables, Variant

#: K and V, by which of their rank's two chunks they are.
_Chunks = dict[int, list[Tensor]]
#: Terms of dK and dV, by the chunk and "k" or "v".
_Terms = dict[tuple[int, str], Tensor]


def _half(x: Tensor, half: int) -> Tensor:
    return x.tensor_split(2, 1)[half]


class Ring:
    def __init__(self, group: Group, variant: Variant) -> None:
        self.group, self.variant = group, variant
        self._options = {name: variant.options[name] for name in ("backend", "target")}

    def _rows(self, rank: int) -> tuple[range, range]:
        return chunks_of(rank, self.group.size, self.variant.counts[2])

    def _keys(self, rank: int) -> tuple[range, range]:
        return chunks_of(rank, self.group.size, self.variant.counts[3])

    def _pairs(self, rank: int, owner: int) -> list[tuple[int, int]]:
        """Of a rank's chunks of queries and an owner's chunks of keys, those with work to do.

        Each chunk of queries starts with its own keys, whatever the mask, and so has a result.
        """
        rows, keys = self._rows(rank), self._keys(owner)
        return [
            (a, b)
            for a, b in ((0, 0), (1, 1), (0, 1), (1, 0))
            if (rank == owner and a == b) or self.variant.may_see(rows[a], keys[b])
        ]

    def _needed(self, rank: int, owner: int) -> list[int]:
        return sorted({b for _, b in self._pairs(rank, owner)})

    def most_chunks_received(self) -> int:
        ranks = range(self.group.size)
        return max(sum(len(self._needed(a, b)) for b in ranks if b != a) for a in ranks)

    def _fetch(self, step: int, own: _Chunks) -> tuple[Transfer, _Chunks]:
        group = self.group
        sent = [x for b in self._needed(group.neighbour(step), group.rank) for x in own[b]]
        needed = self._needed(group.rank, group.neighbour(-step))
        chunks = {b: [x.new_empty(x.shape) for x in own[b]] for b in needed}
        return group.shift(step, sent, [x for pair in chunks.values() for x in pair]), chunks

    def _steps(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[list[tuple[int, int, Block]]]:
        """For each step, its blocks, each with the chunks that its queries and keys are."""
        group = self.group
        chunks = own = {b: [_half(k, b), _half(v, b)] for b in (0, 1)}
        for step in range(group.size):
            upcoming = self._fetch(step + 1, own) if step + 1 < group.size else None
            owner = group.neighbour(-step)
            rows, keys = self._rows(group.rank), self._keys(owner)
            blocks = []
            for a, b in self._pairs(group.rank, owner):
                offsets = rows[a].start, keys[b].start, 0
                is_first = step == 0 and a == b
                blocks.append(
                    (a, b, Block(_half(q, a), chunks[b][0], chunks[b][1], *offsets, is_first))
                )
            yield blocks
            if upcoming is not None:
                transfer, chunks = upcoming
                transfer.wait()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, tables: Tables, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
        """The output, the LSE, and what `backward` needs."""
        halves = [MergedOutput(self._options) for _ in (0, 1)]
        for blocks in self._steps(q, k, v):
            for a, _, block in blocks:
                halves[a].add(self.variant.forward(block, tables, torch.float32))
        outputs, lses = zip(*[half.finish() for half in halves], strict=True)
        out, lse = q.new_empty((*q.shape[:3], v.shape[3]), dtype=dtype), torch.cat(lses, 1)
        for a, output in enumerate(outputs):
            _half(out, a).copy_(output)
        return out, lse, (q, k, v, out, lse)

    def backward(
        self,
        kept: Sequence[Tensor],
        incoming: Sequence[Tensor],
        tables: Tables,
        wanted: Sequence[str],
    ) -> Tables:
        """Of a table, it gives this rank's term."""
        q, k, v, *narrow = *kept, *incoming
        results = [x.float() for x in narrow]  # A kernel with an f32 output gives f32 gradients.
        heads = {"q": q, "k": k, "v": v}
        gradients = {name: x.new_empty(x.shape) for name, x in heads.items() if name in wanted}
        sums = {
            (half, name): Sum(_half(x, half), self._options)
            for name, x in gradients.items()
            for half in (0, 1)
        }
        for name in tables.keys() & wanted:
            gradients[name] = tables[name].new_zeros(tables[name].shape, dtype=torch.float32)
        on_the_way: list[tuple[Transfer, _Terms]] = []
        for step, blocks in enumerate(self._steps(q, k, v)):
            owed: _Terms = {}
            for a, b, block in blocks:
                of_rows = Results(*[_half(x, a) for x in results])
                for name, term in self.variant.backward(block, tables, of_rows, wanted).items():
                    if name == "q":
                        sums[a, name].add(term)
                    elif name in tables:
                        gradients[name].add_(term)
                    elif (b, name) in owed:
                        owed[b, name] += term
                    else:
                        owed[b, name] = term
            on_the_way.append(self._send_home(step, owed, gradients))
            while len(on_the_way) > (step + 1 < self.group.size):
                transfer, terms = on_the_way.pop(0)
                transfer.wait()
                for key, term in terms.items():
                    sums[key].add(term)
        for total in sums.values():
            total.finish()
        return gradients

    def _send_home(self, step: int, owed: _Terms, gradients: Tables) -> tuple[Transfer, _Terms]:
        """Sends a step's terms of dK and dV to their owner. Gives those that come here."""
        if step == 0:
            return Transfer([]), owed
        due = {name: gradients[name] for name in ("k", "v") if name in gradients}
        coming: _Terms = {
            (b, name): x.new_empty(_half(x, b).shape, dtype=torch.float32)
            for b in self._needed(self.group.neighbour(step), self.group.rank)
            for name, x in due.items()
        }
        return self.group.shift(
            -step, [owed[key] for key in sorted(owed)], [*coming.values()]
        ), coming
