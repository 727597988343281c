"""Edits saved models, and runs the MoE block that transformers has for them."""

import copy
import inspect
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy


def edit_config(folder, **changes):
    """Changes the text model's entries. A change to `...` removes the entry."""
    config = section = json.loads((folder / "config.json").read_text())
    for name in ("thinker_config", "text_config", "ffn_config"):
        section = section.get(name, section)
    for name, value in changes.items():
        section[name] = value
        if value is ...:
            del section[name]
    (folder / "config.json").write_text(json.dumps(config))


def save_tensors(folder, tensors, file_format="pt"):
    contiguous = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    safetensors.numpy.save_file(contiguous, folder / "model.safetensors", {"format": file_format})


def load_tensors(folder):
    """safetensors.numpy cannot give FP8."""
    dtypes = {"F32": "float32", "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
    dtypes |= {"F16": "float16", "U8": "uint8", "I32": "int32", "I64": "int64"}
    return {
        name: np.frombuffer(entry["data"], dtypes[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in safetensors.deserialize((folder / "model.safetensors").read_bytes())
    }


def edit_tensors(folder, edit):
    tensors = load_tensors(folder)
    edit(tensors)
    save_tensors(folder, tensors)


class ModelBlock:
    """The MoE block of a model's decoder layer 1, on a copy of the config that tests may edit."""

    def __init__(self, model):
        decoder = getattr(model, "thinker", model).get_decoder()
        if not hasattr(decoder, "layers"):
            decoder = model.base_model
        layer = (decoder.blocks if hasattr(decoder, "blocks") else decoder.layers)[1]
        names = ("block_sparse_moe", "mlp", "feed_forward", "mixer", "ffn")
        self._modules = [next(getattr(layer, name) for name in names if hasattr(layer, name))]
        if getattr(layer, "shared_mlp", None) is not None:  # Granite adds it outside the block
            self._modules.append(layer.shared_mlp)
        self._config = decoder.config

    @property
    def config(self):
        return getattr(self._config, "ffn_config", self._config)

    def but(self, **changes):
        """The same weights, in a block that is built from a changed config."""
        block = copy.copy(self)
        block._config = copy.copy(self._config)
        if self.config is not self._config:
            block._config.ffn_config = copy.copy(self.config)
        for name, value in changes.items():
            setattr(block.config, name, value)
        block._modules = []
        for module in self._modules:
            by_layer = "layer_idx" in inspect.signature(type(module)).parameters
            rebuilt = type(module)(block._config, **({"layer_idx": 1} if by_layer else {}))
            rebuilt.load_state_dict(module.state_dict(), assign=True)
            block._modules.append(rebuilt.eval())
        return block

    def __call__(self, x):
        torch = pytest.importorskip("torch")
        with torch.no_grad():
            outputs = [module(torch.from_numpy(x.astype("float32"))) for module in self._modules]
        return sum((y[0] if isinstance(y, tuple) else y).numpy().reshape(x.shape) for y in outputs)
