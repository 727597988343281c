"""The two ways in which a proof can fail."""

from __future__ import annotations


class Refused(Exception):
    """FastDeploy's method stays, for good. `reason` is the same for layers that fail alike."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Unproved(Refused):
    """The probes showed nothing either way, so they are worth another try."""
