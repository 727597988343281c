"""The manual's examples run, its signatures are the real ones, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest
from support.models import save_model

import fastdeploy_moe

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


# The page on sharding needs several processes. The tests of their subjects run these.
RUN_ELSEWHERE = ("distributed.md", "models.md", "pytorch.md")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_examples(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page, "python"))
    monkeypatch.chdir(tmp_path)
    # A small model in a folder of the same name spares the download.
    for model_id in re.findall(r'from_pretrained\("([^"]+)"', code):
        save_model(tmp_path / model_id, "granitemoe", intermediate_size=64)
    names = {}
    exec(compile(code, page.name, "exec"), names)
    assert names["x"].astype("float32").isfinite().all()
    assert names.get("y", names.get("fused")).shape == names["x"].shape


def test_signatures():
    text = " ".join(" ".join(block for page in PAGES for block in blocks(page, "text")).split())
    for module in (fastdeploy_moe, fastdeploy_moe.incubate):
        for name in set(module.__all__) - {"distributed", "incubate", "library_path"}:
            signature = inspect.signature(getattr(module, name))
            bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
            assert name + str(inspect.Signature(bare)).replace("'", '"') in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
