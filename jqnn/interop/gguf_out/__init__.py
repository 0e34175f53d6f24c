"""The zoo's language models as GGUF files, which llama.cpp runs."""

from jqnn.interop.gguf_out.export import to_gguf

__all__ = ["to_gguf"]
