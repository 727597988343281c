import math
import runpy
import sys
from pathlib import Path

import pytest
from support.models import save_model

torch = pytest.importorskip("torch")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLE = str(Path(__file__).parents[2] / "examples/granite.py")
SERVER = str(Path(EXAMPLE).with_name("serve_granite.py"))
PROMPT = [5, 9, 3, 20, 11]
TEXT = "".join(f"{token} " for token in PROMPT)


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


@pytest.fixture
def run(monkeypatch, capsys):
    def result_line(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program, *map(str, arguments)])
        runpy.run_path(program, run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1 if "--perplexity" in arguments else -2]

    return result_line


def test_greedy_tokens_equal_transformers_eagerly_and_served(granite, run, tmp_path):
    folder, model = granite
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=32, do_sample=False)[0]
    assert len(set(expected.tolist()[len(PROMPT) :])) > 3
    printed = run(EXAMPLE, "--model", folder, "--dtype", "float32", "--export", tmp_path, TEXT)
    assert list(map(int, printed.split())) == expected.tolist()
    assert run(SERVER, tmp_path, TEXT) == printed


def test_a_quantised_model_is_saved_loaded_and_served(granite, run, tmp_path):
    saved, graph = tmp_path / "saved", tmp_path / "graph"
    quantised = run(
        EXAMPLE, "--model", granite[0], "--quantize", "weight_only_int4", "--save", saved, TEXT
    )
    assert quantised != run(EXAMPLE, "--model", granite[0], TEXT)
    assert run(EXAMPLE, "--model", saved, "--export", graph, TEXT) == quantised
    assert run(SERVER, graph, TEXT) == quantised
    with pytest.raises(FileExistsError):
        run(EXAMPLE, "--model", saved, "--save", saved, TEXT)


@pytest.mark.parametrize("options", [(), ("--quantize", "weight_only_int8")])
def test_perplexity_equals_transformers(granite, options, run, tmp_path):
    folder, model = granite
    text = torch.arange(3, 32).repeat(2)[None]
    (tmp_path / "text").write_text(" ".join(map(str, text[0].tolist())))
    printed = run(EXAMPLE, "--model", folder, "--perplexity", tmp_path / "text", *options)
    expected = math.exp(model(text, labels=text).loss)
    assert float(printed.split()[1]) == pytest.approx(expected, rel=0.01)
