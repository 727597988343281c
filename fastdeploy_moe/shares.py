"""Pickles of 0.1.0 look for this name here."""

from .distributed.shards import Shard as Share

__all__ = ["Share"]
