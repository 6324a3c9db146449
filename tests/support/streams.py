"""The recorded inputs: a 6 x 3 table and a bias, with 30 steps of gradients."""

import json
from pathlib import Path

import numpy as np

import talweg
from support.arrays import dense, native_sparse, snapshot, tensor, variable

REFERENCE = Path(__file__).parents[1] / "data" / "reference"
INPUTS = json.loads((REFERENCE / "inputs.json").read_text())


def initial_variables(dtype="float32", table="embeddings"):
    initial = INPUTS["initial"]
    return [variable(initial["table"], table, dtype), variable(initial["bias"], "bias", dtype)]


def gradients(stream="sparse", form="rows", dtype="float32", steps=30):
    """`form` says how a sparse gradient comes: as "rows", "native" or "dense"."""
    for step in INPUTS["gradients"][stream][:steps]:
        table = step["table"]
        if stream == "dense":
            table = tensor(table, dtype)
        elif form == "rows":
            table = talweg.Rows(np.array(table["indices"], "int32"), tensor(table["values"], dtype))
        elif form == "native":
            table = native_sparse(table["indices"], table["values"], 6)
        else:
            table = tensor(dense(table["indices"], table["values"], 6), dtype)
        yield [table, tensor(step["bias"], dtype)]


def run(optimizer, stream="sparse", form="rows", dtype="float32", steps=7):
    """The weights after some steps."""
    variables = initial_variables(dtype)
    for step in gradients(stream, form, dtype, steps):
        optimizer.apply(step, variables)
    return snapshot(variables)
