"""Builds PyTorch modules whose parameters are shared memory. Importing this imports PyTorch."""

from ._attach import attach
from ._pretrained import from_pretrained

__all__ = ["attach", "from_pretrained"]
