"""The FastDeploy plug-in: its MoE layers run on our kernels, once that is proved to be right."""

from .seams import install

__all__ = ["install"]
