"""`help()` and the reference explain every public name."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import griffe
import pytest

MODULES = ("", ".ops", ".calibration", ".interop", ".testing", ".nnx", ".linen", ".zoo")
FOR_JAX_AND_FLAX = ("tree_flatten", "tree_unflatten", "set_view")
# Users get these from jqnn, so they have attributes to explain and no arguments.
RESULTS = (
    *("QModel", "QAT", "LoRA", "EntryPoints", "KVCache", "Recipe", "Comparison", "Layer", "Report"),
    *("Summary", "Sweep", "OnnxExport", "TFLiteExport", "Verification", "Weight", "Block"),
    "GpuProgram",
)
MAIN = (
    *("quantize_model", "save", "load", "report", "compare", "sweep", "search_recipe"),
    *("prepare_qat", "prepare_lora", "quantize_params", "lift", "integerize", "Recipe", "QModel"),
    *("QParams", "QTensor", "quantize", "dequantize", "fake_quantize", "choose_qparams"),
    *("ops.conv", "ops.linear", "ops.dot_general", "ops.einsum", "ops.add"),
    *("interop.to_onnx", "interop.from_onnx", "interop.to_tflite", "nnx.Linear", "linen.Dense"),
    *("zoo.load", "zoo.generate"),
)


def members(cls):
    owners = [owner for owner in reversed(cls.__mro__) if owner.__module__.startswith("jqnn")]
    for name, member in {k: v for owner in owners for k, v in vars(owner).items()}.items():
        if (name.startswith("_") and name != "__call__") or name.startswith(FOR_JAX_AND_FLAX):
            continue
        if isinstance(member, property | functools.cached_property):
            yield name, member
        elif inspect.isroutine(member) and name not in getattr(cls, "__dataclass_fields__", ()):
            yield name, getattr(cls, name)


def public():
    for suffix in MODULES:
        module = importlib.import_module(f"jqnn{suffix}")
        for name in module.__all__:
            path, thing = f"{suffix}.{name}".lstrip("."), getattr(module, name)
            if not inspect.ismodule(thing):
                yield path, thing
            if inspect.isclass(thing):
                yield from ((f"{path}.{key}", member) for key, member in members(thing))


PUBLIC = dict(public())


def sections(thing):
    text = inspect.getdoc(thing) or ""
    if inspect.isclass(thing) and "__init__" in vars(thing):
        text += "\n\n" + inspect.cleandoc(thing.__init__.__doc__ or "")
    return griffe.Docstring(text).parse("google", warnings=False)


def arguments(thing):
    is_class = inspect.isclass(thing)
    own = thing.__init__ if is_class and thing.__init__ is not object.__init__ else thing
    names = set(inspect.signature(own).parameters) - {"self"}
    return names - {"parent", "name"} if is_class and "parent" in names else names


@pytest.mark.parametrize("path", PUBLIC)
def test_a_public_name_explains_its_arguments_and_result(path):
    thing = PUBLIC[path]
    found = sections(thing)
    assert found, "it has no docstring"
    assert found[0].kind == "text"
    if not callable(thing) or path.rpartition(".")[2] in RESULTS:
        return
    lists = [section for section in found if section.kind in ("parameters", "attributes")]
    assert arguments(thing) <= {item.name.lstrip("*") for s in lists for item in s.value}
    if not inspect.isclass(thing) and inspect.signature(thing).return_annotation not in (
        None,
        "None",
    ):
        assert any(section.kind in ("returns", "yields") for section in found)


@pytest.mark.parametrize("path", MAIN)
def test_a_main_name_has_an_example(path):
    assert any(section.kind == "examples" for section in sections(PUBLIC[path]))


@pytest.mark.parametrize(("module", "page"), [("jqnn", "jqnn.md"), ("jqnn.zoo", "zoo.md")])
def test_a_page_that_orders_its_names_has_them_all(module, page):
    text = (Path(__file__).parents[1] / "docs" / "reference" / page).read_text("utf-8")
    names = importlib.import_module(module).__all__
    assert {name for name in names if f".{name}" not in MODULES} <= set(re.findall(r"\w+", text))
