"""Making a run fail on sizes that the model would refuse.

ONNX has no assertion, and runtimes do not compare sizes that share a name. But a Gather past the
end of its data is an error, whose message has the node's name.
"""

import functools
from collections.abc import Sequence

from jqnn.graph.signature import Signature
from jqnn.interop.onnx_out.writer import OnnxWriter, integers


def checked(w: OnnxWriter, signature: Signature, outputs: Sequence[str]) -> list[str]:
    """The outputs, which now depend on the checks, so that no optimizer drops those."""
    breaches = [*w.sizes.misfits(), *((c.text, w.sizes.breach(c)) for c in signature.constraints)]
    if not breaches:
        return list(outputs)
    zeros = [
        w.nodes.add("Gather", [w.name(integers(0)), breach], 1, f"the model needs {need}", {})[0]
        for need, breach in breaches
    ]
    zero = w.emit("Squeeze", functools.reduce(functools.partial(w.emit, "Add"), zeros), integers(0))
    return [w.emit("Gather", w.emit("Unsqueeze", y, integers(0)), zero) for y in outputs]
