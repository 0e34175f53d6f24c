"""Compares jqnn, eagerly and under jit, with what `record` wrote. Prints the table of the docs.

python -m tests.oracles.measure FILE
"""

import sys
from collections import defaultdict

import jax
import numpy as np

import jqnn
from tests.oracles.cases import RUNTIMES, all_cases


def main(file):
    compiled, found, faults = {}, defaultdict(lambda: defaultdict(list)), []
    with np.load(file) as recorded:
        for draw in sorted({int(name.split("/")[0]) for name in recorded}):
            for case in all_cases(draw):
                expected, arguments = recorded[f"{draw}/{case}"], case.arguments()
                for run in (case.run, compiled.setdefault(str(case), jax.jit(case.run))):
                    comparison = jqnn.compare(expected, run(*arguments))
                    found[case.op][case.numerics].append((comparison, expected.size))
                    if comparison.max_abs_diff > (0 if case.is_exact else 1):
                        faults.append(f"draw {draw}, {case}: {comparison}")
        values = sum(recorded[name].size for name in recorded)
    print(f"| Op | {' | '.join(RUNTIMES)} |\n{'|---' * (len(RUNTIMES) + 1)}|")
    for op, row in found.items():
        print(f"| `{op}` | {' | '.join(cell(row[name]) for name in RUNTIMES)} |")
    print(f"\n{values:,} values on JAX {jax.__version__}")
    sys.exit("\n".join(faults) or None)


def cell(results):
    if not results:
        return "–"
    share = 1 - np.average([c.match_ratio for c, _ in results], weights=[n for _, n in results])
    return "exact" if all(c.match_ratio == 1 for c, _ in results) else f"{100 * share:.2g}%"


if __name__ == "__main__":
    main(*sys.argv[1:])
