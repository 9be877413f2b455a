"""What float8 attention costs a pretrained language model, with the kernel's roundings simulated in PyTorch on a CPU.

python benchmarks/float8_attention_error.py MODEL TEXT_FILE

Everything else stays in float32. The kernel differs in rounding each probability against the maximum so far, and not
that of the whole row, and in the tensor cores' shorter sums within a tile.
"""

import statistics
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

TOKENS = 1024


def rounded(x, axes):
    scale = x.abs().amax(axes, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def main(name, text_file):
    errors = []

    def attend(module, query, key, value, mask, scaling, **_):
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        exact = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
        key = key - key[:, :, :: TOKENS // 64].mean(2, keepdim=True)
        scores = rounded(query, 3) @ rounded(key, (2, 3)).mT * scaling + torch.full((TOKENS, TOKENS), -torch.inf).triu(
            1
        )
        probs = (scores - scores.amax(3, keepdim=True)).exp_().mul_(256)
        out = probs.to(torch.float8_e4m3fn).float() @ rounded(value, (2, 3)) / probs.sum(3, keepdim=True)
        errors.append(float((out - exact).norm() / exact.norm()))
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("float8", attend)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(Path(text_file).read_text(), return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    if ids.shape[1] < TOKENS:
        sys.exit(f"{text_file} has fewer than {TOKENS} tokens")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    wanted = model(ids).logits[0]
    model.set_attn_implementation("float8")
    got = model(ids).logits[0]
    before, after = (F.cross_entropy(logits[:-1], ids[0, 1:]).exp() for logits in (wanted, got))
    print(f"one layer's attention: median {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    print(f"logits: {(got - wanted).norm() / wanted.norm():.1%}, perplexity: {before:.2f} to {after:.2f}")
    print(f"same likeliest token: {(got.argmax(1) == wanted.argmax(1)).float().mean():.1%}")


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
