"""All that a release offered stays. `python -m tests.test_released_api` records what is new."""

import ast
import contextlib
import runpy
from pathlib import Path

import msgspec.inspect
import pytest
import typer

import jqnn
from jqnn import zoo
from jqnn.cli import app
from jqnn.core.formats import FORMATS, HALVES
from jqnn.graph.run import FOREIGN, OPS
from jqnn.numerics import RUNTIMES
from jqnn.spec.recipe import presets

RECORD = Path(__file__).with_name("released_api.txt")
# For the settings that also take objects, whose types list no choices.
WORDS = (
    *(*FORMATS, "fp8", "float32", *HALVES, "minmax", "moving_average", "percentile", "mse"),
    *("robust", "nearest", "gptq", "learned", "none", "hadamard"),
)


def command_lines():
    for name, command in typer.main.get_command(app).commands.items():
        options = [p for p in command.params if p.opts[0].startswith("-")]
        shown = [(p.name, p) for p in command.params if p not in options]
        shown += [("*", None)] + [(p.opts[0][2:].replace("-", "_"), p) for p in options]
        parts = [n if p is None or p.required else f"{n}={p.default!r}" for n, p in shown]
        yield f"command {name}({', '.join(parts)})"


def recipe_keys(kind, path):
    match kind:
        case msgspec.inspect.StructType():
            for field in kind.fields:
                yield from recipe_keys(field.type, f"{path}.{field.name}")
        case msgspec.inspect.VarTupleType():
            yield from recipe_keys(kind.item_type, path)
        case msgspec.inspect.LiteralType():
            yield from (f"{path}: {value}" for value in kind.values)
        case msgspec.inspect.Metadata(extra={"read": read}):
            yield from [f"{path}: {word}" for word in WORDS if is_read(read, word)] or [path]
        case _:
            yield path


def is_read(read, word):
    with contextlib.suppress(ValueError):
        return bool(read(word, ""))


def offered():
    entries = runpy.run_path(str(RECORD.parents[1] / "scripts" / "public_api.py"))["entries"]
    tables = {"preset": presets(), "numerics": RUNTIMES, "format": FORMATS}
    tables |= {"zoo": zoo.names(), "saved op": OPS.keys() - {FOREIGN}}
    return [
        *(f"{entry.module}.{entry.name}{entry.parameters}" for entry in list(entries())),
        *command_lines(),
        *recipe_keys(msgspec.inspect.type_info(jqnn.Recipe), "recipe"),
        *(f"{kind} {name}" for kind, names in tables.items() for name in sorted(names)),
    ]


def parameters(line):
    """For each: its position, whether it can be named, and its default. None if it has none."""
    found = ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args
    ordered = found.posonlyargs + found.args
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults + found.kw_defaults
    rest = {"*": found.vararg, "**": found.kwarg}
    uses = {stars: (None, None, "()") for stars, p in rest.items() if p}
    for p, default in zip(ordered + found.kwonlyargs, defaults, strict=True):
        position = ordered.index(p) if p in ordered else None
        uses[p.arg] = position, p not in found.posonlyargs or None, default and ast.unparse(default)
    return uses


def still_works(old, new):
    """Whether each call that `old` took means the same to `new`."""
    if "(" not in old or "(" not in new:
        return "(" not in old
    before, after = parameters(old), parameters(new)
    return all(after[name][2] for name in after.keys() - before.keys()) and all(
        name in after and all(a in (None, b) for a, b in zip(use, after[name], strict=True))
        for name, use in before.items()
    )


def broken(released, present):
    by_name = {line.partition("(")[0]: line for line in present}
    pairs = ((old, by_name.get(old.partition("(")[0])) for old in released)
    return [old for old, new in pairs if new is None or not still_works(old, new)]


def test_nothing_released_is_removed_or_changed():
    released, present = RECORD.read_text("utf-8").splitlines(), offered()
    assert not broken(released, present)
    assert released == present, "run `python -m tests.test_released_api` to record the additions"


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a=0, b=1, c=2, d=3, *, e=4)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(x=0, a=0, b=1, *, c=2)", False),
        ("f(a, b=2, *, c=2)", False),
        ("f(a, b=1, *, c)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=2, d)", False),
    ],
)
def test_what_counts_as_a_change(new, works):
    assert bool(broken(["f(a, b=1, *, c=2)"], [new])) != works


if __name__ == "__main__":
    lines = offered()
    if lost := broken(RECORD.read_text("utf-8").splitlines(), lines):
        raise SystemExit("\n".join(["These no longer work as they were released:", *lost]))
    RECORD.write_text("\n".join(lines) + "\n", "utf-8")
