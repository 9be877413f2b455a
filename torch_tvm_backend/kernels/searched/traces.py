"""MetaSchedule's traces as JSON. Records travel, so only instructions that rearrange loops and memory are replayed."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from tvm import s_tir, tirx

from ...compat.tvm_internals import register_tensor_intrinsics
from ...errors import ToolchainError

_INSTRUCTIONS = frozenset(
    {"GetSBlock", "GetLoops", "GetChildBlocks", "GetProducers", "GetConsumers", "EnterPostproc", "Annotate"}
    | {"Unannotate", "SamplePerfectTile", "SamplePartitionedTile", "SampleCategorical", "SampleComputeLocation"}
    | {"Split", "Fuse", "Reorder", "AddUnitLoop", "Parallel", "Vectorize", "Unroll", "Bind", "ComputeAt", "RFactor"}
    | {"ReverseComputeAt", "ComputeInline", "ReverseComputeInline", "CacheRead", "CacheWrite", "ReIndex", "SetScope"}
    | {"DecomposeReduction", "StorageAlign", "TransformLayout", "TransformBlockLayout", "PadEinsum", "Blockize"}
    | {"Tensorize"}
)
# Other annotations can carry source code, as pragma_import_c does.
_ANNOTATION = re.compile(
    r"meta_schedule\.\w+|pragma_auto_unroll_max_step|pragma_unroll_explicit|warp_execution|double_buffer_scope"
    r"|software_pipeline_(stage|order|async_stages)|tirx\.manifest_shared_memory_local_stage|vector_bytes|local_stage"
)
_NAME = re.compile(r'"?[\w.]{0,200}"?', re.ASCII)
_INDEX_NODE = re.compile(
    r"None|int|ffi\.(String|Array)|ir\.(PrimType|Var|IntImm)|tirx\.IndexMap|prim\.(Add|Sub|Mul|FloorDiv|FloorMod|Cast)"
)


def _is_plain(item: Any, depth: int = 0) -> bool:
    if isinstance(item, list):
        return depth < 6 and all(_is_plain(part, depth + 1) for part in item)
    if isinstance(item, str) and item.startswith("{"):  # an index map
        nodes = json.loads(item)["nodes"]
        names = (node["data"] for node in nodes if node["type"] == "ffi.String")
        return all(_INDEX_NODE.fullmatch(node["type"]) for node in nodes) and all(map(_NAME.fullmatch, names))
    return bool(_NAME.fullmatch(item)) if isinstance(item, str) else not isinstance(item, dict)


@functools.lru_cache(maxsize=4096)
def _is_safe(text: str) -> bool:
    instructions, _ = trace = json.loads(text)
    return _is_plain(trace) and all(
        kind in _INSTRUCTIONS and (kind != "Annotate" or _ANNOTATION.fullmatch(attributes[0]))
        for kind, _, attributes, _ in instructions
    )


def is_safe(trace: Any) -> bool:
    try:
        return _is_safe(json.dumps(trace))
    except (ValueError, TypeError, LookupError, RecursionError):
        return False


def _plain(item: Any) -> Any:
    if isinstance(item, list):
        return [_plain(part) for part in item]
    if isinstance(item, tirx.IntImm):
        return bool(item.value) if str(item.ty.dtype) == "bool" else int(item.value)
    if isinstance(item, str) and item.startswith("{"):
        return json.dumps(json.loads(item), separators=(",", ":"))
    return float(item.value) if isinstance(item, tirx.FloatImm) else item


def to_json(trace: Any) -> list[Any]:
    return _plain(trace.as_json())


def replay(trace: list[Any], module: Any) -> Any:
    if not is_safe(trace):
        raise ToolchainError("a schedule's trace has an instruction that is not replayed")
    if any(kind == "Tensorize" for kind, *_ in trace[0]):
        register_tensor_intrinsics()
    schedule = s_tir.Schedule(module, error_render_level="fast")
    try:
        s_tir.schedule.Trace.apply_json_to_schedule(trace, schedule)
    except Exception as error:
        raise ToolchainError(f"a schedule's trace does not fit its op: {error}") from None
    return schedule
