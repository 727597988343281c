"""Pickles of 0.1.0 look for these names here."""

from .layer.weights import PinnedWeight, Weight, to_array, to_tensor

__all__ = ["PinnedWeight", "Weight", "to_array", "to_tensor"]
