"""Language models under each preset, and under Qwix: perplexity on WikiText-2, and file size.

The validation text calibrates, and the test text is scored. Bits count the codes, scales and zero
points of 4-bit weights in the file.
"""

import math
import tempfile
from pathlib import Path

import _language
import jax
import numpy as np
from safetensors.numpy import load_file

import jqnn
from jqnn import zoo


def bits_per_weight(file: Path, entries: jqnn.EntryPoints) -> str:
    """The file's tensors are named "<number>/<part>", and a weight's codes are "values"."""
    leaves = jax.tree.leaves(entries, is_leaf=lambda x: isinstance(x, jqnn.QTensor))
    narrow = [q for q in leaves if isinstance(q, jqnn.QTensor) and q.qparams.format.bits == 4]
    if not narrow:
        return ""
    codes, tensors = {np.asarray(q.data).tobytes() for q in narrow}, load_file(file)
    owners = {name.split("/")[0] for name, x in tensors.items() if x.tobytes() in codes}
    if len(owners) != len(narrow):
        raise SystemExit(f"found {len(owners)} of the {len(narrow)} 4-bit weights in {file}")
    nbytes = sum(x.nbytes for name, x in tensors.items() if name.split("/")[0] in owners)
    return f"{8 * nbytes / sum(math.prod(q.shape) for q in narrow):.2f}"


def main() -> None:
    parser = _language.parser(__doc__)
    parser.add_argument("--windows", type=int, default=40, help="how many to score")
    options = parser.parse_args()
    print("| Model | Recipe | Perplexity | Above float | File, MB | Bits per 4-bit weight |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in options.models:
        model, exact = zoo.load(_language.MODELS[name]), None
        text = options.wikitext / "wiki.test.raw"
        windows = model.tokenizer.windows(text, options.window, options.windows)
        for row in options.rows:
            with tempfile.TemporaryDirectory() as scratch:
                if row == "float":
                    own, size, bits = model, sum(x.nbytes for x in jax.tree.leaves(model)), ""
                elif row in _language.QWIX:
                    import _qwix

                    own, bits = _qwix.quantized(model, row, "__call__"), ""
                    size = _qwix.file_bytes(own, Path(scratch, "checkpoint"))
                else:
                    file = _language.saved(name, model, row, options, Path(scratch))
                    own, size = jqnn.load(file), file.stat().st_size
                    bits = bits_per_weight(file, own)
            perplexity = zoo.perplexity(own, windows)
            exact = perplexity if row == "float" else exact
            above = f"{perplexity / exact - 1:+.2%}" if exact and row != "float" else ""
            cells = f"{perplexity:.3f} | {above} | {size / 1e6:.1f} | {bits}"
            print(f"| {name} | `{row}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
