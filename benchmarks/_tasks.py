"""Real models, each with data to calibrate on, and a judge that has other data."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import signal
from scipy.io import wavfile

import jqnn
from jqnn import zoo

Model = Callable[..., Any]
_TOKENS = 24  # of a generated sequence


class Task(NamedTuple):
    model: Model
    batches: list[tuple[np.ndarray, ...]]
    judge: Callable[[Model], str]
    float_bytes: int
    forward: "Task | None" = None  # the same with no loop, for ONNX


def _nbytes(weights: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(weights))


def _pieces(items: Any, size: int) -> Iterator[Any]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _joined(model: Model, batches: list[Any]) -> np.ndarray:
    return np.concatenate([model(*batch) for batch in batches])


def pictures(name: str, data: Path) -> Task:
    """Every eighth picture calibrates. A picture's class is its position."""
    model, files = zoo.load(name), sorted((data / "imagenet").glob("*.jpg"))
    every = np.stack([model.preprocessing(file) for file in files])
    classes = np.flatnonzero(np.arange(len(files)) % 8)
    own, others = ([(x,) for x in _pieces(part, 25)] for part in (every[::8], every[classes]))
    expected = _joined(functools.partial(nnx.jit(lambda model, x: model(x)), model), others)

    def judge(qmodel: Model) -> str:
        found = expected if qmodel is model else _joined(qmodel, others)
        top, same = (np.mean(found.argmax(1) == y) for y in (classes, expected.argmax(1)))
        return f"{top:.1%} top-1, {same:.1%} same, {jqnn.compare(expected, found).sqnr_db:.1f} dB"

    return Task(model, own, judge, _nbytes(model))


def language(name: str, data: Path) -> Task:
    model, folder = zoo.load(name), data / "wikitext2"
    own = model.tokenizer.windows(folder / "wiki.valid.tokens", 1024, 8)
    others = model.tokenizer.windows(folder / "wiki.test.raw", 1024, 16)
    exact = zoo.perplexity(model, others)

    def judge(qmodel: Model) -> str:
        found = exact if qmodel is model else zoo.perplexity(qmodel, others)
        return f"perplexity {found:.2f}, {found / exact - 1:+.1%}"

    return Task(model, [(np.reshape(x, (1, -1)),) for x in own], judge, _nbytes(model))


def _sentences(data: Path, counts: tuple[int, int]) -> Iterator[list[str]]:
    """Plain ones from the validation text, and then from the test text."""
    for file, count in zip(("wiki.valid.tokens", "wiki.test.raw"), counts, strict=True):
        text = (data / "wikitext2" / file).read_text()
        found = re.findall(r"(?<=\. )[A-Z][A-Za-z, ]{40,100} \.", text)
        yield [re.sub(r" ([,.])", r"\1", each) for each in found[:: len(found) // count][:count]]


def _tokenized(name: str, texts: list[str]) -> list[tuple[np.ndarray, ...]]:
    from transformers import AutoTokenizer

    given = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np")
    arrays = (_pieces(given[key].astype(np.int32), 16) for key in ("input_ids", "attention_mask"))
    return list(zip(*arrays, strict=True))


def encoder(name: str, data: Path) -> Task:
    model = zoo.load(name)
    own, others = (_tokenized(name, texts) for texts in _sentences(data, (128, 256)))
    is_token = np.concatenate([mask for _, mask in others]) == 1
    expected = _joined(model, others)[is_token]

    def judge(qmodel: Model) -> str:
        return f"{jqnn.compare(expected, _joined(qmodel, others)[is_token]).sqnr_db:.1f} dB"

    return Task(model, own, judge, _nbytes(model))


def translator(name: str, data: Path) -> Task:
    from transformers import FlaxT5ForConditionalGeneration

    t5, task = FlaxT5ForConditionalGeneration.from_pretrained(name), "Translate to German: "
    texts = _sentences(data, (64, 256))
    return _generating(
        t5,
        lambda ids, mask: t5.generate(ids, attention_mask=mask, max_length=_TOKENS).sequences,
        lambda ids, mask, tokens: t5(ids, mask, decoder_input_ids=tokens).logits,
        *(_tokenized(name, [task + text for text in own]) for own in texts),
    )


def transcriber(name: str, data: Path) -> Task:
    """It hears sentences that the program espeak-ng speaks."""
    from transformers import AutoFeatureExtractor, FlaxWhisperForConditionalGeneration

    whisper = FlaxWhisperForConditionalGeneration.from_pretrained(name)
    features, config = AutoFeatureExtractor.from_pretrained(name), whisper.generation_config

    def sound(text: str) -> np.ndarray:
        with tempfile.NamedTemporaryFile() as file:
            subprocess.check_call(["espeak-ng", "-w", file.name, text])
            rate, x = wavfile.read(file.name)
        return signal.resample_poly(x / 2**15, 16_000, rate)

    def spoken(texts: list[str]) -> tuple[np.ndarray]:
        sounds = list(map(sound, texts))
        return (features(sounds, sampling_rate=16_000, return_tensors="np").input_features,)

    def logits(sounds: Any, tokens: Any) -> Any:
        suppressed = np.isin(np.arange(whisper.config.vocab_size), config.suppress_tokens)
        return jnp.where(suppressed, -1e9, whisper(sounds, tokens).logits)

    return _generating(
        whisper,
        lambda x: whisper.generate(x, language="<|en|>", max_length=_TOKENS).sequences,
        logits,
        *(list(map(spoken, _pieces(own, 4))) for own in _sentences(data, (16, 96))),
        prompt=4,
    )


def _generating(
    model: Any, generate: Model, logits: Model, own: list[Any], others: list[Any], prompt: int = 1
) -> Task:
    """Greedy search keeps to float's sequence for as long as it takes float's token after it."""
    compiled, end = jax.jit(generate), model.config.eos_token_id
    taught = [[(*x, np.asarray(compiled(*x))) for x in batches] for batches in (own, others)]
    expected = np.concatenate([batch[-1] for batch in taught[1]])[:, prompt:]
    is_token = np.cumsum(expected == end, 1) - (expected == end) == 0

    def figures(found: np.ndarray) -> str:
        is_same = np.cumprod((found == expected) | ~is_token, 1)
        return f"{is_same[:, -1].mean():.1%} of sequences, {is_same[is_token].mean():.1%} of tokens"

    def judge(qmodel: Model) -> str:
        return figures(_joined(compiled if qmodel is generate else qmodel, others)[:, prompt:])

    def judge_forward(qmodel: Model) -> str:
        return figures(_joined(lambda *x: qmodel(*x).argmax(-1), taught[1])[:, prompt - 1 : -1])

    size = _nbytes(model.params)
    return Task(generate, own, judge, size, Task(logits, taught[0], judge_forward, size))


TASKS = {
    "ResNet-18": functools.partial(pictures, "timm/resnet18.a1_in1k"),
    "MobileNetV3-Small": functools.partial(pictures, "timm/mobilenetv3_small_100.lamb_in1k"),
    "GPT-2": functools.partial(language, "openai-community/gpt2"),
    "SmolLM2-135M": functools.partial(language, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "MiniLM": functools.partial(encoder, "sentence-transformers/all-MiniLM-L6-v2"),
    "flan-t5-small": functools.partial(translator, "google/flan-t5-small"),
    "whisper-tiny": functools.partial(transcriber, "openai/whisper-tiny"),
}
