import math
import runpy
import sys
from pathlib import Path

import pytest
from support.models import save_model

torch = pytest.importorskip("torch")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLE = str(Path(__file__).parents[2] / "examples/granite.py")
PROMPT = [5, 9, 3, 20, 11]


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    model = save_model(
        folder,
        "granitemoe",
        intermediate_size=64,
        tie_word_embeddings=True,
        attention_multiplier=0.3,
        embedding_multiplier=0.5,
        residual_multiplier=0.7,
        logits_scaling=2.0,
        eos_token_id=None,
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    return folder, model


def run_example(monkeypatch, capsys, folder, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--model", *map(str, (folder, *arguments))])
    runpy.run_path(EXAMPLE, run_name="__main__")
    return capsys.readouterr().out


def test_greedy_tokens_equal_transformers(granite, monkeypatch, capsys):
    folder, model = granite
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=32, do_sample=False)[0]
    assert len(set(expected.tolist()[len(PROMPT) :])) > 3
    prompt = " ".join(map(str, PROMPT)) + " "
    printed = run_example(monkeypatch, capsys, folder, "--dtype", "float32", prompt)
    assert list(map(int, printed.splitlines()[0].split())) == expected.tolist()


@pytest.mark.parametrize("options", [(), ("--quantize", "weight_only_int8")])
def test_perplexity_equals_transformers(granite, options, monkeypatch, capsys, tmp_path):
    folder, model = granite
    text = torch.arange(3, 32).repeat(2)[None]
    (tmp_path / "text").write_text(" ".join(map(str, text[0].tolist())))
    printed = run_example(monkeypatch, capsys, folder, "--perplexity", tmp_path / "text", *options)
    expected = math.exp(model(text, labels=text).loss)
    assert float(printed.split()[1]) == pytest.approx(expected, rel=0.01)
