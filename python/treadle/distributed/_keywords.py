"""The variant that keywords and traced functions describe."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle import _native
from treadle._compose import Parameter, attention_text, heads, table
from treadle._dtypes import dtype_name
from treadle._errors import ArgumentError
from treadle._recipe import Recipe
from treadle._trace import Trace, traced
from treadle.distributed._variant import SINK_GATE, Block, Tables, Variant

_INDICES = "request", "q.head", "q.row", "k.pos"


def _write(trace: Trace, score_mod: Any, mask_mod: Any) -> list[str]:
    def indices() -> list[Any]:
        return [trace.let(name, "i32", natural=True) for name in _INDICES]

    seen = "true" if mask_mod is None else trace.run(mask_mod, "bool", *indices())
    score = trace.let("logit", "f32")
    modified = score.text if score_mod is None else trace.run(score_mod, "f32", score, *indices())
    return [f"let seen = {seen}", f"score {modified}"]


@dataclasses.dataclass
class KeywordVariant(Variant):
    scale: float
    causal: bool
    window: int | None
    softcap: float | None
    precision: str = "exact"
    _clauses: list[str] = dataclasses.field(default_factory=list)
    _types: dict[str, str] = dataclasses.field(default_factory=dict)

    def compose(
        self,
        given: Tables,
        score_mod: Callable[..., Any] | None,
        mask_mod: Callable[..., Any] | None,
        device: torch.device,
    ) -> Tables:
        """Writes the clauses. Gives the tensors that they read, from those of the keywords."""
        for name in "window", "softcap":
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ArgumentError(f"'{name}' must be positive, but is {value}")
        if self.precision not in ("exact", "8bit"):
            raise ArgumentError(f"'precision' must be 'exact' or '8bit', not {self.precision!r}")
        tables = given | self._tables(device)
        conditions = [] if self.starts is None else ["in_request"]
        if self.causal:
            conditions.append(_native.CAUSAL)
        if self.window is not None:
            sides = [_native.BEHIND] if self.causal else [_native.BEHIND, _native.AHEAD]
            conditions += [f"{side} < window" for side in sides]
        self._clauses = [*self._coordinates(), f"let logit = {self._logit(tables)}"]
        if "sinks" in tables:
            if (shape := list(tables["sinks"].shape)) != [self.counts[1]]:
                raise ArgumentError(f"'sinks' must have the shape [{self.counts[1]}], not {shape}")
            self._clauses.append(_native.SINKS.replace("= ", "= " + SINK_GATE))
        if self.precision == "8bit":
            self._clauses.append(_native.EIGHT_BITS)
        functions, captured = traced(_write, device, False, score_mod, mask_mod)
        if torch.is_grad_enabled():
            functions.check_derivative()
        self._clauses += [*functions.clauses, f"keep {' and '.join([*conditions, 'seen'])}"]
        parameters = [table(name, x) for name, x in tables.items()] + functions.parameters(captured)
        self._types = {name: kind for name, kind, _ in parameters}
        return {name: x for name, _, x in parameters}

    def _logit(self, tables: Tables) -> str:
        logit = "dot(q, k) * scale"
        if self.softcap is not None:
            logit = _native.SOFTCAP.format(logit, "softcap")
        if "bias" in tables:
            logit += f" + {self._element('bias', tables['bias'], 4)}"
        if "alibi_slopes" in tables:
            slope = self._element("alibi_slopes", tables["alibi_slopes"], 2)
            alibi = _native.CAUSAL_ALIBI if self.causal else _native.ALIBI
            logit = alibi.format(logit, slope)
        return logit

    def _element(self, name: str, x: Tensor, axes: int) -> str:
        """A read of a table that broadcasts to the first `axes` of the counts."""
        counts, indices = self.counts[:axes], _INDICES[:axes]
        checked = axes if self.starts is None else 2  # Documents differ in length.
        shape = (1,) * (axes - x.ndim) + tuple(x.shape)
        if not 0 < x.ndim <= axes or any(shape[n] not in (1, counts[n]) for n in range(checked)):
            raise ArgumentError(
                f"'{name}' has the shape {list(x.shape)}, which does not broadcast to "
                f"{list(counts)}; every rank passes it whole"
            )
        places = ["0" if size == 1 else index for size, index in zip(shape, indices, strict=True)]
        return f"{name}[{', '.join(places[axes - x.ndim :])}]"

    def facts(self) -> dict[str, str]:
        names = "scale", "causal", "window", "softcap", "precision"
        digest = hashlib.sha256("\n".join(self._clauses).encode()).hexdigest()[:12]
        facts = {f"'{name}'": str(getattr(self, name)) for name in names}
        return facts | {"'score_mod' or 'mask_mod'": f"the trace {digest}"}

    def _may_see_behind(self, distance: int) -> bool:
        is_near = self.window is None or abs(distance) < self.window
        return is_near and (distance >= 0 or not self.causal)

    def _spec(
        self, block: Block, tables: Tables, dtype: torch.dtype
    ) -> tuple[Recipe, dict[str, Any]]:
        given = {"window": self.window, "scale": self.scale, "softcap": self.softcap}
        numbers = {name: x for name, x in given.items() if x is not None}
        types = dict.fromkeys(self._integers(block), "i32") | self._types
        types |= {name: "i32" if name == "window" else "f32" for name in numbers}
        parameters = [heads(name, x, "dense") for name, x in zip("qkv", block, strict=False)]
        parameters += [Parameter(name, kind, None) for name, kind in types.items()]
        text = attention_text(
            block.q.shape[2], block.q.shape[3], parameters, dtype_name(dtype, "out"), self._clauses
        )
        return Recipe(text, "", (), "<spec>", ""), numbers
