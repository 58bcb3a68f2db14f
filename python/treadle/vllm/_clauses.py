"""The clauses that the user gives layers in `--additional-config`."""

from typing import Any, NamedTuple

from vllm.model_executor.models.utils import extract_layer_index

from treadle._compose import Parameter
from treadle._errors import ArgumentError
from treadle._native import EIGHT_BITS

_WHERE = "'treadle' in --additional-config"


class Clauses(NamedTuple):
    #: The indices of the layers that they are for, or None for all.
    layers: list[int] | None = None
    keep: str | None = None
    score: str | None = None
    precision: str = "exact"

    def of_precision(self) -> list[str]:
        return [] if self.precision == "exact" else [EIGHT_BITS]


def all_clauses(config: Any) -> list[Clauses]:
    extra = config.additional_config
    entries = extra.get("treadle", []) if isinstance(extra, dict) else []
    found = []
    for entry in entries if isinstance(entries, list) else [entries]:
        if not isinstance(entry, dict) or not entry.keys() <= set(Clauses._fields):
            raise ArgumentError(
                f"{_WHERE} must be a dict with the keys {', '.join(Clauses._fields)}, or a list "
                f"of such dicts, but has {entry!r}"
            )
        clauses = Clauses(**entry)
        if not all(isinstance(x, str | None) for x in (clauses.keep, clauses.score)):
            raise ArgumentError(f"in {_WHERE}, 'keep' and 'score' must be texts: {entry!r}")
        if clauses.precision not in ("exact", "8bit"):
            raise ArgumentError(f"in {_WHERE}, 'precision' must be 'exact' or '8bit': {entry!r}")
        if clauses.layers is not None:
            count = config.model_config.get_total_num_hidden_layers()
            if not isinstance(clauses.layers, list) or not all(
                type(x) is int and 0 <= x < count for x in clauses.layers
            ):
                raise ArgumentError(
                    f"in {_WHERE}, 'layers' must be a list of numbers from 0 to {count - 1}, "
                    f"but is {clauses.layers!r}"
                )
        found.append(clauses)
    return found


def clauses_of(layer_name: str, entries: list[Clauses]) -> tuple[Clauses, int]:
    """And the layer's index."""
    if not entries:
        return Clauses(), 0
    index = extract_layer_index(layer_name)
    own = [each for each in entries if each.layers is None or index in each.layers]
    if len(own) > 1:
        raise ArgumentError(f"{_WHERE} has {len(own)} entries for layer {index}; give it one")
    return own[0] if own else Clauses(), index


def with_own(
    own: Clauses, index: int, first_head: int, keep: str, score: str, parameters: list[Parameter]
) -> list[str]:
    """The layer's `keep` and `score`, joined by the user's. It adds to the parameters."""
    clauses = []
    if own.keep or own.score:
        parameters += [Parameter("first_head", "i32", first_head), Parameter("layer", "i32", index)]
        clauses.append("let head = first_head + q.head")
    if own.keep:
        # It only hides keys. Those that the layer hides are freed, or not yet computed.
        clauses.append(f"let own_keep =\n{own.keep}")
        keep = f"({keep}) and own_keep"
    if own.score:
        clauses += [f"let score = {score}", f"let own_score =\n{own.score}"]
        score = "own_score"
    return [*clauses, *([] if keep == "true" else [f"keep {keep}"]), f"score {score}"]
