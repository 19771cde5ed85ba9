"""Generates text with a Hugging Face model whose whole decoding loop is one ONNX Loop.

A causal model decodes greedily, and an encoder-decoder searches with beams.
It needs: pip install torch transformers
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor
from torch_loop import Step, save_loop

import ortgpu_helpers as oh

NEVER = -1e9  # as a score
BEAMS = 4


def empty_cache(config: Any, rows: int) -> list[Tensor]:
    """Each layer's keys and values, with no position yet."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layers = getattr(config, "num_decoder_layers", config.num_hidden_layers)
    return [torch.zeros(rows, heads, 0, width) for _ in range(2 * layers)]


def to_cache(past: Sequence[Tensor]) -> Any:
    return hf.DynamicCache(zip(past[::2], past[1::2], strict=True))


def from_cache(cache: Any) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def greedy(net: Any, prompt: Tensor, mask: Tensor, steps: Tensor) -> tuple[list[Tensor], Step]:
    """The first step takes the whole prompt, and each later one takes one token."""
    ends, batch = torch.tensor(net.generation_config.eos_token_id).view(-1), prompt.shape[0]

    def step(i, tokens, ids, positions, mask, done, *past):
        cache = to_cache(past)
        logits = net(
            ids, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=1
        ).logits
        token = torch.where(done, ends[0], logits.argmax(2))
        done = done | (token == ends).any(1, keepdim=True)
        tokens, mask = torch.cat([tokens, token], 1), torch.cat([mask, torch.ones_like(token)], 1)
        return ~done.all(), tokens, token, positions[:, -1:] + 1, mask, done, *from_cache(cache)

    tokens, done = torch.zeros(batch, 0, dtype=torch.long), torch.zeros(batch, 1, dtype=torch.bool)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return [tokens, prompt, positions, mask, done, *empty_cache(net.config, batch)], step


def beams(net: Any, prompt: Tensor, mask: Tensor, steps: Tensor) -> tuple[list[Tensor], Step]:
    """Finds the text with the best mean log-probability, as `generate(num_beams=BEAMS)` does."""
    end, batch = net.generation_config.eos_token_id, prompt.shape[0]
    memory = net.get_encoder()(prompt, mask).last_hidden_state.repeat_interleave(BEAMS, 0)
    source = {"encoder_outputs": (memory,), "attention_mask": mask.repeat_interleave(BEAMS, 0)}
    first_row = BEAMS * torch.arange(batch)[:, None]

    def step(i, best, texts, scores, ended, done, *past):
        cache = hf.EncoderDecoderCache(own := to_cache(past), hf.DynamicCache())
        logits = net(decoder_input_ids=texts[:, -1:], cache=cache, **source).logits[:, 0]
        # Twice as many as there are beams, since half of them may end here.
        totals = scores.reshape(-1, 1) + logits.log_softmax(1)
        totals, picks = totals.view(batch, -1).topk(2 * BEAMS)
        rows, tokens = first_row + picks // net.config.vocab_size, picks % net.config.vocab_size
        ending = (tokens == end) | (i + 1 == steps)

        # Of the texts that have ended, keep the best one, and the scores of the best few.
        means = torch.where(ending & ~done, totals / (i + 1), NEVER)[:, :BEAMS]
        mean, k = means.max(1, keepdim=True)
        found = torch.cat([texts[rows.gather(1, k)[:, 0], 1:], tokens.gather(1, k)], 1)
        best = torch.where(mean > ended[:, :1], found, torch.cat([best, 0 * k + end], 1))
        ended = torch.cat([ended, means], 1).topk(BEAMS).values

        scores, kept = torch.where(ending, NEVER, totals).topk(BEAMS)
        rows, tokens = rows.gather(1, kept).view(-1), tokens.gather(1, kept).view(-1, 1)
        done = done | (scores[:, :1] / (i + 1) <= ended[:, -1:])
        texts, past = torch.cat([texts[rows], tokens], 1), [x[rows] for x in from_cache(own)]
        return ~done.all(), best, texts, scores, ended, done, *past

    best, done = torch.zeros(batch, 0, dtype=torch.long), torch.zeros(batch, 1, dtype=torch.bool)
    start = net.generation_config.decoder_start_token_id
    texts = torch.full((batch * BEAMS, 1), start, dtype=torch.long)
    scores = torch.tensor([0] + [NEVER] * (BEAMS - 1)).expand(batch, BEAMS)
    ended = torch.full((batch, BEAMS), NEVER)
    return [best, texts, scores, ended, done, *empty_cache(net.config, batch * BEAMS)], step


def load(name: str) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    both = hf.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = hf.AutoModelForSeq2SeqLM if both else hf.AutoModelForCausalLM
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right" if both else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return kind.from_pretrained(name, attn_implementation="eager", dtype=torch.float32), tokenizer


def export(net: Any, path: Path) -> None:
    """The model takes what `feeds` gives, and returns the new tokens, padded with the end token."""
    ones = torch.ones(2, 3, dtype=torch.long)
    search = partial(beams if net.config.is_encoder_decoder else greedy, net)
    save_loop(net, search, {"prompt": ones, "mask": ones.clone(), "steps": torch.tensor(4)}, path)


def feeds(tokenizer: Any, prompts: list[str], steps: int) -> dict[str, Any]:
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True)
    else:
        ids = tokenizer(prompts, padding=True)
    given = {"prompt": ids["input_ids"], "mask": ids["attention_mask"], "steps": steps}
    return {name: np.array(x, np.int64) for name, x in given.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The best way to learn a language is"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=40, help="the most new tokens")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the ONNX model")
    args = parser.parse_args()

    net, tokenizer = load(args.model)
    with tempfile.TemporaryDirectory() as folder:
        export(net, path := args.save or Path(folder, "model.onnx"))
        del net
        session = oh.InferenceSession(path, device=args.device)
        inputs = feeds(tokenizer, args.prompts, args.steps)
        session.warm_up(inputs)  # Without this, a first run takes ORT's own kernels.
        (tokens,) = session.run(None, inputs)
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), session.report(), sep="\n\n")


if __name__ == "__main__":
    main()
