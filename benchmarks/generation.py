"""transformers' `generate` with a static cache, in eager and compiled, as a markdown table.

python benchmarks/generation.py llama        a Llama of 1B random weights on the GPU: 128 tokens in, 64 out
python benchmarks/generation.py pretrained   a small pretrained model on the CPU, also with int8 weights
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from torch_tvm_backend.dispatch.turns import alone_on

_PROMPT = "The fastest way to run a language model on one machine is"
_WARM_UPS = 3  # the last of them replays CUDA graphs


def _compare(contenders: dict[str, Callable[[], torch.Tensor]], device: torch.device, repeats: int) -> None:
    """The contenders take turns, so that a slow spell of the machine hits all of them."""
    tokens = {name: [run() for _ in range(_WARM_UPS)][-1] for name, run in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            with alone_on(device):
                start = time.perf_counter()
                run().cpu()
                times[name].append((time.perf_counter() - start) * 1e3)
    first = next(iter(tokens))
    print(f"| Contender | Median ms | Least ms | Leading tokens equal to {first}'s |\n|---|--:|--:|--:|")
    for name, each in times.items():
        reference = tokens.get("eager, int8" if "int8" in name else "eager", tokens[first])
        same = int((tokens[name] == reference).cumprod(0).sum())
        print(f"| {name} | {statistics.median(each):.1f} | {min(each):.1f} | {same} of {len(reference)} |")


def _generator(model: Any, prompt: torch.Tensor, count: int, **settings: Any) -> Callable[[], torch.Tensor]:
    usual = {"do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    lengths = {"min_new_tokens": count, "max_new_tokens": count, "attention_mask": torch.ones_like(prompt)}
    return lambda: model.generate(prompt, **usual, **lengths, **settings)[0, prompt.shape[1] :]


def _sharing_weights(model: Any) -> Any:
    """A model keeps one compiled call, so each contender needs its own."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def llama(arguments: argparse.Namespace) -> None:
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": arguments.layers}
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=8192, vocab_size=128256, tie_word_embeddings=True, **heads
    )
    with torch.device("cuda", 0) as device:
        model, prompt = transformers.LlamaForCausalLM(config).eval().bfloat16(), torch.randint(1000, (1, 128))
    settings = {
        "eager": {"disable_compile": True},
        "inductor": {"compile_config": transformers.CompileConfig()},
        "tvm": {"compile_config": transformers.CompileConfig(backend="tvm")},
        "tvm, freeze": {"compile_config": transformers.CompileConfig(backend="tvm", mode="freeze")},
    }
    chosen = {name: each for name, each in settings.items() if name not in arguments.skip}
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, {arguments.layers} layers\n")
    contenders = {name: _generator(_sharing_weights(model), prompt, 64, **each) for name, each in chosen.items()}
    _compare(contenders, device, arguments.repeats)


def pretrained(arguments: argparse.Namespace) -> None:
    from torchao import quantization

    prompt = transformers.AutoTokenizer.from_pretrained(arguments.model)(_PROMPT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    narrow = copy.deepcopy(model)
    narrow.lm_head.weight = torch.nn.Parameter(narrow.lm_head.weight.detach())  # the embedding stays as it is
    quantization.quantize_(narrow, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    contenders = {}
    for suffix, each in (("", model), (", int8", narrow)):
        compiled = _sharing_weights(each)
        compiled.forward = torch.compile(compiled.forward, backend="tvm", mode="freeze", dynamic=False)
        for name, runner in (("eager", each), ("tvm", compiled)):
            contenders[name + suffix] = _generator(runner, prompt, arguments.tokens, max_cache_len=arguments.cache)
    print(f"{arguments.model}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    chosen = {name: run for name, run in contenders.items() if name not in arguments.skip}
    _compare(chosen, torch.device("cpu"), arguments.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subject", choices=("llama", "pretrained"))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--skip", action="append", default=[], metavar="CONTENDER")
    parser.add_argument("--layers", type=int, default=16, help="of the Llama")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the pretrained one")
    parser.add_argument("--tokens", type=int, default=32, help="that the pretrained model generates")
    parser.add_argument("--cache", type=int, default=4096, help="the length of its cache")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    {"llama": llama, "pretrained": pretrained}[arguments.subject](arguments)


if __name__ == "__main__":
    main()
