"""Says which layers are served. Layers run in order, so one line covers a run of equal ones."""

from __future__ import annotations

import logging
from typing import Any

logger = logging.getLogger("fastdeploy_moe.plugin")

# For each subject, why its latest layer was left, or None if it is served.
_latest: dict[str, str | None] = {}


def make_visible() -> None:
    """FastDeploy configures only its own loggers."""
    logger.setLevel(logger.level or logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def served(layer: Any, subject: str, detail: str) -> None:
    if _is_news(subject, None):
        logger.info("fastdeploy_moe serves %s%s (%s)", subject, _start(layer), detail)


def left(layer: Any, subject: str, reason: str, detail: str = "") -> None:
    """`detail` may differ from layer to layer without making a new line."""
    if _is_news(subject, reason):
        message = "fastdeploy_moe leaves %s to FastDeploy%s: %s%s"
        logger.warning(message, subject, _start(layer), reason, detail and f" ({detail})")


def _is_news(subject: str, reason: str | None) -> bool:
    is_news = subject not in _latest or _latest[subject] != reason
    _latest[subject] = reason
    return is_news


def _start(layer: Any) -> str:
    index = getattr(layer, "layer_idx", -1)
    return f" from layer {index} on" if isinstance(index, int) and index >= 0 else ""
