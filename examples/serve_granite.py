"""Generates text with a predictor, from what granite.py exported. It needs no code of the model.

python examples/serve_granite.py graph "The capital of France is"
"""

import argparse
import json
import os
import time
from pathlib import Path

import paddle
from tokenizers import Tokenizer

import fastdeploy_moe  # noqa: F401  (registers the ops)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate at most")
    options = parser.parse_args()

    folder = options.folder
    model = json.loads((folder / "config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not (tokens := tokenizer.encode(options.prompt).ids):
        parser.error("the prompt has no tokens")
    config = paddle.inference.Config(f"{folder}/granite.json", f"{folder}/granite.pdiparams")
    config.set_cpu_math_library_num_threads(len(os.sched_getaffinity(0)))
    config.disable_mkldnn()  # oneDNN is slower, and changes the logits: see docs/deployment.md
    config.disable_glog_info()
    paddle.set_device("cpu")
    predictor = paddle.inference.create_predictor(config)

    size = model["hidden_size"] // model["num_attention_heads"]
    cache = paddle.zeros([model["num_hidden_layers"], 2, model["num_key_value_heads"], 0, size])
    start, generated = time.perf_counter(), list[int]()
    while len(generated) < options.tokens and model["eos_token_id"] not in generated:
        logits, cache = predictor.run([paddle.to_tensor(generated[-1:] or tokens), cache])
        generated.append(int(logits[-1].argmax()))
    seconds = time.perf_counter() - start
    print(options.prompt + tokenizer.decode(generated))
    print(f"({len(generated)} tokens, {len(generated) / seconds:.1f} a second)")


if __name__ == "__main__":
    main()
