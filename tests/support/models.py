"""Small random models, saved by transformers."""

import pytest

from .tiny_models import tiny_model

_COMMON = {"num_key_value_heads": 2, "vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2}


def save_model(folder, model_type, dtype="float32", max_shard_size="1GB", **changes):
    """Returns the model in float32, with the values that the files hold."""
    torch = pytest.importorskip("torch")
    model = tiny_model(model_type, **_COMMON | changes)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return model.float()
