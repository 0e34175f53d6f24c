"""Real ONNX files in jqnn, beside ONNX Runtime.

python benchmarks/onnx_parity.py DATA_FOLDER
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import helper
from PIL import Image

import jqnn
from jqnn.interop import from_onnx
from jqnn.interop.onnx_in.runtime import exact_session, observe

ENCODER, TEXTS = "Xenova/all-MiniLM-L6-v2", 40


def pictures(data: Path, count: int, size: int) -> np.ndarray:
    files = sorted((data / "imagenet").glob("*.jpg"))[:count]
    return np.stack([Image.open(file).convert("RGB").resize((size, size)) for file in files])


def digits(data: Path) -> None:
    path, test = data / "models" / "onnxzoo_mnist-12-int8.onnx", np.load(data / "mnist_test.npz")
    x, session = test["x"][:, None].astype("float32"), exact_session(str(path))
    expected = np.concatenate([session.run(None, {"Input3": one[None]})[0] for one in x])
    found = np.asarray(from_onnx(path)(x))
    print(
        f"{path.name}: {(found == expected).all(1).sum():,} of {len(x):,} outputs identical, "
        f"top-1 {(found.argmax(1) == test['y']).mean():.2%}"
    )


def layer_by_layer(path: Path, x: np.ndarray) -> None:
    """Each layer reads the runtime's own codes, so that differences do not add up."""
    seen = {name: s for name, s in observe(path, [x]).items() if s.values.dtype.kind in "iu"}
    model = onnx.load(path)
    for node in model.graph.node:
        node.input[:] = [f"given {name}" if name in seen else name for name in node.input]
    for name, (codes, _) in seen.items():
        kind = helper.np_dtype_to_tensor_dtype(codes.dtype)
        model.graph.input.append(helper.make_tensor_value_info(f"given {name}", kind, codes.shape))
    feeds = [x, *(each.values for each in seen.values())]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, cut := Path(folder, "cut.onnx"))
        shapes = [", ".join(map(str, feed.shape)) for feed in feeds]
        found = from_onnx(cut, outputs=list(seen), shapes=shapes)(*feeds)
    print(f"{path.name}, on {len(x)} pictures:")
    for title, is_integer in (("integer kernels", True), ("other layers", False)):
        pairs = zip(seen.values(), found, strict=True)
        own = [(s.values, y) for s, y in pairs if s.kernel.startswith(("QL", "QG")) == is_integer]
        result = jqnn.compare(*map(list, zip(*own, strict=True)))
        print(
            f"  {len(own)} {title}: {1 - result.match_ratio:.5%} of codes differ, "
            f"by at most {result.max_abs_diff:.0f}"
        )


def top_1(path: Path, x: np.ndarray) -> None:
    qmodel, session = from_onnx(path), onnxruntime.InferenceSession(path)
    batches, name = np.split(x, len(x) // 20), session.get_inputs()[0].name
    ours = np.concatenate([qmodel(batch) for batch in batches]).argmax(1)
    theirs = np.concatenate([session.run(None, {name: batch})[0] for batch in batches]).argmax(1)
    labels = np.arange(len(x))
    print(
        f"{path.name}: top-1 {(ours == labels).mean():.1%} on {len(x):,} pictures; "
        f"{(theirs == labels).mean():.1%} in a default session"
    )


def encoder(data: Path) -> None:
    path = hf_hub_download(ENCODER, "onnx/model_quantized.onnx")
    words = Path(hf_hub_download(ENCODER, "vocab.txt")).read_text("utf-8").split("\n")
    index = {word: position for position, word in enumerate(words)}
    text = (data / "wikitext2" / "wiki.test.raw").read_text("utf-8").lower().split()
    known = np.array([index[word] for word in text if word in index])
    unfused = onnxruntime.SessionOptions()
    unfused.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    qmodel, session = from_onnx(path), onnxruntime.InferenceSession(path)
    plain = onnxruntime.InferenceSession(path, unfused)
    peers = {
        "jqnn": lambda feeds: qmodel(*feeds.values()),
        "the runtime without fusion": lambda feeds: plain.run(None, feeds)[0],
    }
    for length in (8, 32, 128, 512):
        cosines = {name: [] for name in peers}
        for ids in known[: TEXTS * length].reshape(TEXTS, 1, length).copy():
            ids[:, 0], ids[:, -1] = index["[CLS]"], index["[SEP]"]
            feeds = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
            a = session.run(None, feeds)[0][0].mean(0)
            for name, run in peers.items():
                b = np.asarray(run(feeds))[0].mean(0)
                cosines[name].append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
        for name, found in cosines.items():
            print(
                f"{ENCODER}, {length} tokens, {name}: median cosine {np.median(found):.4f}, "
                f"least {min(found):.4f}, {np.sum(np.array(found) >= 0.999)} of {TEXTS} at 0.999"
            )


def main(data: Path) -> None:
    digits(data)
    encoder(data)
    classifier = data / "models" / "st_mobilenet_v2_224_per_tensor.onnx"
    detector = data / "models" / "st_ssd_mobilenet_v2_fpnlite_256_int8.onnx"
    layer_by_layer(classifier, pictures(data, 8, 224))
    layer_by_layer(detector, pictures(data, 8, 256))
    top_1(classifier, pictures(data, 1000, 224))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
