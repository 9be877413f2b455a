"""examples/chat, held to transformers' own greedy answers."""

import runpy
import subprocess
import sys

import pytest
from exported_models import ROOT

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WITHOUT_PYTORCH = f"""
import runpy, sys
sys.modules.update(torch=None, transformers=None)
sys.path.insert(0, {str(ROOT)!r})
runpy.run_path({str(ROOT / "examples/chat/chat.py")!r}, run_name="__main__")
"""


def export(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["export.py", *map(str, arguments), "--tune", "off"])
    runpy.run_path(str(ROOT / "examples/chat/export.py"), run_name="__main__")


def chat(folder, lines, max_tokens):
    command = [sys.executable, "-c", WITHOUT_PYTORCH, folder, "--max-tokens", str(max_tokens)]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def eager_answers(name, lines, max_tokens):
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(name), []
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for line in lines:
        messages.append({"role": "user", "content": line})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        tokens = model.generate(prompt, do_sample=False, max_new_tokens=max_tokens)[0, prompt.shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)})
    return "".join(f"{each['content']}\n" for each in messages[1::2])


def save_tiny_model(folder):
    """Each character is a token."""
    vocabulary = {each: n for n, each in enumerate(["</s>", *"abcdefghijklmnopqrstuvwxyz :"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, eos_token_id=0, initializer_range=0.3, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_a_tiny_model(device, tmp_path, monkeypatch, unchecked):
    save_tiny_model(source := tmp_path / "source")
    export(monkeypatch, tmp_path, "--model", source, "--context", 128, "--chunk", 4, "--device", device)
    first, last = ["hello", "a line of many chunks so " * 3], "the earlier turns must go " * 4
    done = chat(tmp_path, [first[0], "x" * 200, first[1], last], 8)
    assert done.stdout == eager_answers(source, first, 8) + eager_answers(source, [last], 8)
    assert len(set(done.stdout)) > 8 and "and the context holds 128" in done.stderr


@pytest.mark.slow
def test_smollm2(tmp_path, monkeypatch):
    export(monkeypatch, tmp_path)
    lines = ["What is the capital of France?", "And of Italy?"]
    printed = chat(tmp_path, lines, 24).stdout
    assert "Paris" in printed and printed == eager_answers("HuggingFaceTB/SmolLM2-135M-Instruct", lines, 24)
