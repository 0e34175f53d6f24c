"""Quantized PyTorch modules and tensors. Nothing here imports PyTorch until it is called."""

from jqnn.interop.torch_in.importer import from_torch
from jqnn.interop.torch_in.table import OPERATORS
from jqnn.interop.torch_in.tensors import tensor_from_torch, tensor_to_torch

__all__ = ["OPERATORS", "from_torch", "tensor_from_torch", "tensor_to_torch"]
