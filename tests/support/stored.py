"""Opens what tests/stored/save.py stored with an earlier release. Importing this needs Paddle."""

import dataclasses
import pickle
import tarfile
from pathlib import Path

import paddle

from fastdeploy_moe import FusedMoE
from support.checks import assert_rows_close
from support.layers import array

ARCHIVE = Path(__file__).parents[1] / "stored" / "0.1.0.tar.xz"


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@dataclasses.dataclass
class StoredItem:
    path: Path  # without a suffix

    def __post_init__(self):
        self.case = self.unpickled(".case")

    def unpickled(self, suffix=".pickle"):
        return pickle.loads(self.path.with_suffix(suffix).read_bytes())

    def state_dict(self, **options):
        return paddle.load(f"{self.path}.pdparams", **options)

    def graph(self):
        return paddle.jit.load(f"{self.path}.graph")

    def random_layer(self):
        """Of the stored layer's format, made as that release's manual says."""
        layer, method = FusedMoE(**self.case["options"]), self.case["quant_method"]
        if method == "none":
            return layer
        return layer.quantize(method, group_size=self.case["group_size"])

    def assert_same_output(self, layer):
        x = paddle.to_tensor(self.case["x"]).astype(self.case["options"].get("dtype", "bfloat16"))
        assert_rows_close(array(layer(x)), self.case["y"])
