"""One of the two processes of test_distributed.py. Each has two simulated devices."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jqnn
from tests.models import normal, weight
from tests.ptq.patterns import PATTERNS

FIRST, SECOND = weight(1, 12, 16), weight(2, 16, 4)
BATCHES = [normal(seed, 4, 5, 12) * (1 + seed % 3) + seed for seed in range(5)]
HISTOGRAMS = {
    "check": False,  # it clips so much that the model is poor
    "default": {"activations": {"observer": "percentile", "percentile": 95}},
}
GPTQ = {
    "samples": 20,
    "default": {"weights": {"dtype": "int4", "rounding": "gptq"}, "activations": {"mode": "float"}},
}


def model(x, first=FIRST):
    return jax.nn.relu(x @ first) @ SECOND


def outcome(batches, recipe="w8a8", model=model, distributed=True):
    try:
        qmodel = jqnn.quantize_model(model, batches, recipe, distributed=distributed)
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return jax.device_get(jax.tree.leaves(qmodel)), np.asarray(qmodel(BATCHES[0]))


def repaired(index):
    pattern = PATTERNS["a large feature"]
    qmodel = jqnn.quantize_model(pattern.model, pattern.batches()[index::2], distributed=True)
    sqnr = jqnn.compare(pattern.model(pattern.unseen), qmodel(pattern.unseen)).sqnr_db
    return jax.device_get(jax.tree.leaves(qmodel)), sqnr


def main(address, index, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    own, mesh = (BATCHES[:1], BATCHES[1:])[index], Mesh(np.array(jax.devices()), ("all",))

    def spread(*spec):
        sharding = NamedSharding(mesh, P(*spec))
        return [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in BATCHES]

    found = {
        "unequal": outcome(own),
        "empty": outcome(own[: index * 9]),
        "nan": outcome([x * np.float32(np.nan if index else 1) for x in own]),
        "no recipe": outcome(own, ("w8a8", "nonsense")[index]),
        "recipes": outcome(own, ("w8a8", HISTOGRAMS)[index]),
        "weights": outcome(own, model=lambda x: model(x, FIRST + index)),
        "columns": outcome(spread(None, None, "all")),
        "not asked": outcome(spread("all"), distributed=False),
        "global": outcome(spread("all")),
        "histograms": outcome(own, HISTOGRAMS),
        "gptq": outcome(own, GPTQ),
        "few samples": outcome(own, GPTQ | {"samples": 8}),
        "auto": repaired(index),
        "lengths": outcome([x[:, : 3 + index] for x in own]),
    }
    Path(folder, str(index)).write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
