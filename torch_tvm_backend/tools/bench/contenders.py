"""The ways to run a model that can be raced."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch_tvm_backend.input_errors import InputError
from torch_tvm_backend.tools.models.parsing import OptionValue, parse_options

EAGER = "eager"
STOCK_TVM = "stock-tvm"
EXPORTED, AOT_INDUCTOR, ONNX_RUNTIME = AHEAD_OF_TIME = ("tvm-exported", "aot-inductor", "onnxruntime")
OUR_BACKENDS = ("tvm", "torch_tvm", EXPORTED)
PEER_BACKENDS = (EAGER, "inductor")
DEFAULT_CONTENDERS = (EAGER, "inductor-frozen", "tvm", "tvm:freeze=true")
TRAINING_CONTENDERS = (EAGER, "inductor", "inductor-graphs", "tvm")


@dataclass(frozen=True)
class Contender:
    name: str
    backend: str
    options: dict[str, OptionValue] = field(default_factory=dict)
    freeze_while_tracing: bool = False
    """Dynamo reads only Inductor's global `freezing` switch; without it, weights stay inputs and are not folded."""

    @property
    def is_ours(self) -> bool:
        return self.backend in OUR_BACKENDS


_FROZEN: dict[str, OptionValue] = {"freezing": True, "triton.cudagraphs": True}
# The extra option changes nothing, but with equal options the two would share code after a graph break.
_FOLDED: dict[str, OptionValue] = {**_FROZEN, "freezing_discard_parameters": False}
_MAX_AUTOTUNE: dict[str, OptionValue] = {
    "max_autotune": True,
    "coordinate_descent_tuning": True,
    "triton.cudagraphs": True,
}
_PRESETS = {
    preset.name: preset
    for preset in (
        Contender("inductor-graphs", "inductor", {"triton.cudagraphs": True}),
        Contender("inductor-frozen", "inductor", _FROZEN),
        Contender("inductor-folded", "inductor", _FOLDED, freeze_while_tracing=True),
        Contender(
            "inductor-tuned", "inductor", _FOLDED | {"coordinate_descent_tuning": True}, freeze_while_tracing=True
        ),
        Contender("inductor-max-autotune", "inductor", _MAX_AUTOTUNE),
    )
}


def parse_contender(text: str, our_options: Mapping[str, OptionValue] | None = None) -> Contender:
    """Parse `NAME` or `NAME:OPTION=VALUE,...`. Our backend starts from `our_options`."""
    name, has_options, option_text = text.strip().partition(":")
    if not name:
        raise InputError(f"the contender {text!r} names no backend; write NAME or NAME:OPTION=VALUE")
    if name == EAGER and has_options:
        raise InputError("eager takes no options; write eager alone")
    base = _PRESETS.get(name, Contender(name, name))
    inherited = (our_options or {}) if base.is_ours else base.options
    own = parse_options(option_text) if has_options else {}
    return replace(base, name=text.strip(), options={**inherited, **own})
