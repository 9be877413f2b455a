"""Cheaper guards for torchao's weights.

Dynamo guards a tensor subclass by calling its `__tensor_flatten__` twice in every call, which for a decoder takes
longer than its kernels. torchao's reads only attributes that the class lists, so C++ guards on those check the same.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

from torch._dynamo.guards import GuardBuilder, get_verbose_code_parts
from torch._dynamo.source import AttrSource, SubclassAttrListSource
from torch._guards import Guard, Source

from .dynamo import tracing_context

_GUARDED_WITH_THE_TENSOR = ("dtype", "shape")  # reading them would go through `__torch_function__`


def _flattens_as_listed(value: Any) -> bool:
    listed = sys.modules["torchao.utils"].TorchAOBaseTensor.__tensor_flatten__
    return type(value).__tensor_flatten__ is listed and not hasattr(value, "__metadata_guard__")


def _is_static_and_listed(builder: Any, source: Source) -> bool:
    """Only then does the tensor's own guard pin its shape."""
    example = builder.check_fn_manager.output_graph.input_source_to_sizes_strides.get(source)
    static = example is not None and all(type(size) is int for size in example["size"])
    return static and _flattens_as_listed(builder.get(source))


def torchao_attributes_match(builder: Any, guard: Guard) -> None:
    if not _is_static_and_listed(builder, guard.originating_source):
        return builder.TENSOR_SUBCLASS_METADATA_MATCH(guard)
    weight = builder.get(guard)
    present, metadata = weight.__tensor_flatten__()
    absent = [name for name in getattr(weight, "optional_tensor_data_names", ()) if name not in present]
    for name in (name for name in (*metadata, *absent) if name not in _GUARDED_WITH_THE_TENSOR):
        value = copy.deepcopy(getattr(weight, name))
        manager = builder.get_guard_manager_from_source(AttrSource(guard.originating_source, name))
        description = get_verbose_code_parts(f"{guard.name}.{name} == {value!r}", guard)
        manager.add_equals_match_guard(value, description, guard.user_stack)


def inner_tensor_names_match(builder: Any, guard: Guard) -> None:
    """torchao's inner tensors have guards of their own, and those that are None count as attributes."""
    if not _is_static_and_listed(builder, guard.originating_source.base):  # type: ignore[attr-defined]
        builder.EQUALS_MATCH(guard)


def use_cheaper_guards() -> None:
    """Dynamo builds its guards after the backend has returned."""
    context = tracing_context()
    if context is None or "torchao.utils" not in sys.modules:
        return
    guards = list(context.guards_context.dynamo_guards)
    replaced = set()
    for guard in guards:
        if guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH:
            guard.create_fn = torchao_attributes_match
            replaced.add(SubclassAttrListSource(guard.originating_source))
    for guard in guards:
        if guard.create_fn is GuardBuilder.EQUALS_MATCH and guard.originating_source in replaced:
            guard.create_fn = inner_tensor_names_match
