"""Pickles of 0.1.0 look for these names here."""

from .layer.weights import PinnedWeight, Weight

__all__ = ["PinnedWeight", "Weight"]
