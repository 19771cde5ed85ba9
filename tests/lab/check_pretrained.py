"""Checks that a pretrained model, fused by examples/generate.py, gives `generate`'s tokens."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import ortgpu_helpers as oh

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
import generate

STEPS = 24
CAUSAL = [
    "The best way to learn a language is",
    "What is the capital of France?",
    "Like us on Facebook and follow us on",
    "Hello",
]
TRANSLATED = [
    "translate English to German: The house is old.",
    "translate English to French: We will leave tomorrow, unless it rains.",
    "summarize: The river rose all through the night. By morning the lower town was under water,"
    " the bridge was closed, and two hundred people had been taken to the school on the hill.",
    "translate English to Romanian: Although the harvest was poor, the farmers of the valley sold"
    " more wine abroad this year than in any of the twenty years that came before it.",
]


def expected(net, feeds):
    """With each row padded by the end token, as the example pads it."""
    both, end = net.config.is_encoder_decoder, np.ravel(net.generation_config.eos_token_id)[0]
    found = net.generate(
        torch.tensor(feeds["prompt"]),
        attention_mask=torch.tensor(feeds["mask"]),
        max_new_tokens=STEPS,
        do_sample=False,
        num_beams=generate.BEAMS if both else 1,
        pad_token_id=int(end),
    )
    return found[:, 1 if both else feeds["prompt"].shape[1] :].numpy(), end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of a Hugging Face model")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)  # Its threads spin, which is very slow on a busy machine.
    net, tokenizer = generate.load(args.name)
    prompts = TRANSLATED if net.config.is_encoder_decoder else CAUSAL
    lengths = set()
    with tempfile.TemporaryDirectory() as folder:
        generate.export(net, path := Path(folder, "model.onnx"))
        session = oh.InferenceSession(path, device=args.device, loops="fused")
        for batch in [*([prompt] for prompt in prompts), prompts]:
            feeds, start = generate.feeds(tokenizer, batch, STEPS), time.perf_counter()
            (found,) = session.run(None, feeds)
            took = time.perf_counter() - start
            print(f"{took:5.1f} s, {found.shape[1]} steps:", tokenizer.batch_decode(found))
            wanted, end = expected(net, feeds)
            if net.config.is_encoder_decoder:  # The search goes on after its best text has ended.
                more = max(found.shape[1] - wanted.shape[1], 0)
                wanted = np.pad(wanted, [(0, 0), (0, more)], constant_values=end)
            np.testing.assert_array_equal(found, wanted, strict=True)
            lengths.add(found.shape[1])
    print(report := session.report())
    assert [node.path for node in report.nodes] == ["fused"]
    assert min(lengths) < max(lengths) == STEPS, "one prompt must stop early, and one must not"
    print(f"{args.name} gives the tokens of generate.")


if __name__ == "__main__":
    main()
