"""Fail on each break of the public API since a release that CHANGELOG.md does not name.

python scripts/check_api.py REVISION
"""

import re
import sys
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PUBLIC = ("ops", "calibration", "interop", "testing", "nnx", "linen", "zoo")


def public_only(package: griffe.Module) -> griffe.Module:
    """Hide the inner modules, which Griffe takes for public since they have no underscore."""
    for module in (package, *(package[name] for name in PUBLIC if name in package.members)):
        for name, member in module.members.items():
            if not member.is_alias and member.is_module:
                member.public = module is package and name in PUBLIC
    return package


def is_promised(found: griffe.Breakage) -> bool:
    """Whether the reference showed what broke. It hides bases and undocumented members."""
    if found.kind is griffe.BreakageKind.OBJECT_REMOVED and (owner := found.obj.parent).is_class:
        return found.obj.has_docstring or (
            owner.has_docstring and f"{found.obj.name}:" in owner.docstring.value
        )
    return found.kind is not griffe.BreakageKind.CLASS_REMOVED_BASE


def names(found: griffe.Breakage) -> set[str]:
    """The class, member and parameter that a break concerns."""
    owner = found.obj.parent.name if found.obj.parent.is_class else ""
    values = (found.old_value, found.new_value)
    parameters = [value.name for value in values if isinstance(value, griffe.Parameter)]
    if found.obj.name.startswith("__"):
        return {owner}
    return {owner, found.obj.name, *parameters} - {""}


def unlisted(old: griffe.Module, new: griffe.Module, changelog: str) -> list[griffe.Breakage]:
    """The breaks whose names no single line of the changelog's upgrade steps has."""
    steps = changelog.partition("### Upgrading")[2].partition("\n#")[0]
    lines = [set(re.findall(r"\w+", line)) for line in steps.splitlines()]
    return [
        found
        for found in griffe.find_breaking_changes(public_only(old), public_only(new))
        if is_promised(found) and not any(names(found) <= line for line in lines)
    ]


def main(revision: str) -> None:
    old = griffe.load_git("jqnn", ref=revision, repo=ROOT, resolve_aliases=True)
    new = griffe.load(ROOT / "jqnn", resolve_aliases=True)
    if breaks := unlisted(old, new, (ROOT / "CHANGELOG.md").read_text("utf-8")):
        sys.exit("\n".join(found.explain() for found in breaks))


if __name__ == "__main__":
    main(*sys.argv[1:])
