"""Files whose checksum is right and whose description is not."""

import json

import safetensors
import safetensors.numpy

from jqnn.storage import file


def edit_description(path, edit, key="jqnn.model"):
    """`edit` changes the description in place."""
    with safetensors.safe_open(path, "numpy") as opened:
        model = json.loads(opened.metadata()[key])
    edit(model)
    replace_description(path, json.dumps(model), key)


def replace_description(path, text, key="jqnn.model"):
    tensors = safetensors.numpy.load(path.read_bytes())
    header = {"jqnn.version": "1", key: text, "jqnn.sha256": file._checksum(text, tensors)}
    path.write_bytes(safetensors.numpy.save(tensors, header))
