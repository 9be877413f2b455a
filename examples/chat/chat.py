"""Chats with a model that export.py wrote, one line of input for each turn. It needs no PyTorch.

pip install tokenizers jinja2
python examples/chat/chat.py smollm2
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import torch_tvm_backend


class Chat:
    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / "chat.json").read_text())
        self.model = torch_tvm_backend.load(folder / "model.so")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        templates = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = templates.from_string(self.settings["template"], self.settings["special_tokens"])
        self.messages: list[dict[str, str]] = []
        self.cached: list[int] = []  # the tokens in the KV cache

    def _append(self, tokens: list[int]) -> np.ndarray:
        """Gives the logits of the token after them."""
        for start in range(0, len(tokens), self.settings["chunk"]):
            chunk = np.array(tokens[start : start + self.settings["chunk"]], np.int64)
            logits = self.model["prefill"](chunk) if len(chunk) > 1 else self.model["decode"](chunk[0])
        self.cached += tokens
        return logits

    def _read(self, prompt: list[int]) -> np.ndarray:
        """The cache keeps what it shares with the prompt, which is usually all earlier turns."""
        shared = 0
        while shared < min(len(self.cached), len(prompt) - 1) and self.cached[shared] == prompt[shared]:
            shared += 1
        self.model.set_state({"length": np.array(shared, np.int64)})
        del self.cached[shared:]
        return self._append(prompt[shared:])

    def _prompt(self, question: dict[str, str], room: int) -> list[int]:
        """It forgets the oldest turns until the answer has room, or none is left."""
        for first in range(0, len(self.messages) + 1, 2):
            text = self.template.render(messages=[*self.messages[first:], question], add_generation_prompt=True)
            prompt = self.tokenizer.encode(text, add_special_tokens=False).ids
            if len(prompt) + room <= self.settings["context"]:
                break
        if len(prompt) >= self.settings["context"]:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and the context holds {self.settings['context']}")
        del self.messages[:first]
        return prompt

    def answer(self, line: str, max_tokens: int) -> Iterator[str]:
        """Greedily, piece by piece."""
        question, stream, pieces = {"role": "user", "content": line}, DecodeStream(skip_special_tokens=True), []
        logits = self._read(self._prompt(question, max_tokens))
        for _ in range(min(max_tokens, self.settings["context"] - len(self.cached))):
            if (token := int(logits.argmax())) in self.settings["ends"]:
                break
            pieces.append(stream.step(self.tokenizer, token) or "")
            yield pieces[-1]
            logits = self._append([token])
        self.messages += question, {"role": "assistant", "content": "".join(pieces)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-tokens", type=int, default=256, help="in one answer")
    args = parser.parse_args()
    if not (args.folder / "chat.json").exists():
        parser.error(f"{args.folder} holds no model; write one there with export.py")
    chat = Chat(args.folder)
    while True:
        try:
            for piece in chat.answer(input("> " if sys.stdin.isatty() else ""), args.max_tokens):
                print(piece, end="", flush=True)
        except (EOFError, KeyboardInterrupt):
            return
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
        else:
            print(flush=True)


if __name__ == "__main__":
    main()
