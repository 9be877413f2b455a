"""Exports a chat model of transformers' into a folder, for chat.py.

python examples/chat/export.py smollm2
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import torch_tvm_backend


class Generator(torch.nn.Module):
    """Both functions append tokens to the KV cache, and return the next token's logits."""

    def __init__(self, model: torch.nn.Module, context: int) -> None:
        super().__init__()
        model.base_model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
        self.body = TorchExportableModuleWithStaticCache(model.base_model, batch_size=1, max_cache_len=context)
        self.head = model.get_output_embeddings()
        self.register_buffer("length", torch.zeros((), dtype=torch.int64, device=model.device))

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = self.length + torch.arange(tokens.shape[0], device=tokens.device)
        hidden = self.body(input_ids=tokens[None], cache_position=positions)
        self.length += tokens.shape[0]
        return self.head(hidden[:, -1])[0].float()

    def decode(self, token: torch.Tensor) -> torch.Tensor:
        return self.prefill(token[None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--context", type=int, default=1024, help="the most tokens in a conversation")
    parser.add_argument("--chunk", type=int, default=64, help="the most tokens in one call of prefill")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--tune", default="quick", choices=["off", "quick", "full"])
    args = parser.parse_args()
    if not 4 <= args.chunk <= args.context:
        parser.error("--chunk must be at least 4, and at most --context")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if not tokenizer.chat_template:
        parser.error(f"{args.model} has no chat template")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    generator = Generator(model, args.context).eval()
    tokens = torch.tensor(tokenizer.encode("hello, how are you today?")[:4], device=args.device)
    args.folder.mkdir(parents=True, exist_ok=True)
    torch_tvm_backend.export(
        {"prefill": generator.prefill, "decode": generator.decode},
        {"prefill": tokens, "decode": tokens[0]},
        args.folder / "model.so",
        {"tune": args.tune},
        dynamic_shapes={"prefill": [{0: torch.export.Dim("tokens", min=2, max=args.chunk)}]},
    )
    tokenizer.backend_tokenizer.save(str(args.folder / "tokenizer.json"))
    ends = model.generation_config.eos_token_id
    settings = {
        "context": args.context,
        "chunk": args.chunk,
        "ends": [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])],
        "template": tokenizer.chat_template,
        "special_tokens": tokenizer.special_tokens_map,
    }
    (args.folder / "chat.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    main()
