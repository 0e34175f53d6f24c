"""The zoo's language models as compressed-tensors checkpoints, which vLLM and transformers read."""

from jqnn.interop.compressed_tensors.export import to_compressed_tensors

__all__ = ["to_compressed_tensors"]
