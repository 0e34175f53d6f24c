"""Looking into compiled programs."""

import re

import jax


def on_the_cpu():
    """A context for tests of the CPU's own forms, on a machine that has an accelerator."""
    return jax.default_device(jax.devices("cpu")[0])


def contraction_operands(function, *args):
    """The operand types of each convolution and matmul that XLA has compiled for the CPU."""
    with on_the_cpu():  # a GPU's program hides some in calls to libraries
        text = jax.jit(function).lower(*args).compile().as_text()
    types = dict(re.findall(r"%([\w.-]+) = (\w+)\[", text))
    calls = re.findall(r" (?:convolution|dot)\(%([\w.-]+), %([\w.-]+)\)", text)
    return [(types[a], types[b]) for a, b in calls]


def as_on_accelerators(function, *args):
    """The results of the programs that are lowered for CUDA and for TPU, run on this device."""
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
    results = jax.tree.structure(jax.eval_shape(function, *args))
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    programs = {}
    for platform in ("cuda", "tpu"):
        exported = jax.export.export(flat, platforms=[platform], disabled_checks=anywhere)(*leaves)
        programs[exported.mlir_module_serialized] = exported  # mostly they are the same
    return [results.unflatten(exported.call(*leaves)) for exported in programs.values()]
