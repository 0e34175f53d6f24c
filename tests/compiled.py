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
    cuda, tpu = (
        jax.export.export(flat, platforms=[platform], disabled_checks=anywhere)(*leaves)
        for platform in ("cuda", "tpu")
    )
    found = [cuda.call(*leaves)]
    if tpu.mlir_module_serialized != cuda.mlir_module_serialized:  # mostly they are the same
        with on_the_cpu():  # a GPU lacks the TPU's integer convolution
            found.append(tpu.call(*jax.device_get(leaves)))
    return list(map(results.unflatten, found))


def lowered(platform, function, *args):
    """The StableHLO for a platform."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
