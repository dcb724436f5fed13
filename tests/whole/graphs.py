"""Builds graphs without Keras."""

import numpy as np

from pylstm.models import Model
from pylstm.models.builder import GraphBuilder, mark_token_inputs
from pylstm.models.graph import InputSpec
from pylstm.models.operations.linear import Dense
from pylstm.models.operations.recurrence import Recurrence
from pylstm.models.operations.shapes import Reduce
from tests import models
from tests.models import random_normal

LENGTHS = [5, 9, 3, 9, 7, 4]
MASK_VALUE = -1.0


def make_recurrence(I, H, direction="forward", kind="lstm", sequences=True, **options):
    return Recurrence(kind, models.make_model(I, H, direction=direction, kind=kind).layers, sequences, **options)


def make_dense(I, O):
    return Dense("dense", random_normal(I, O), random_normal(O))


def make_sequences():
    """Return a (6, 9, 3) batch with MASK_VALUE in some steps."""
    x = random_normal(len(LENGTHS), 9, 3)
    x[0, 2] = x[1, :2] = x[3, 4:6] = x[4, 6] = MASK_VALUE
    return x


def make_model(connect, *shapes, **settings):
    """`connect(builder, *inputs)` returns the list of outputs. The inputs are named "x0", "x1" and so on."""
    builder = GraphBuilder([InputSpec(f"x{index}", shape) for index, shape in enumerate(shapes)])
    outputs = {f"y{index}": y for index, y in enumerate(connect(builder, *builder.inputs))}
    structure = list(range(len(outputs))) if len(outputs) > 1 else 0
    return Model(mark_token_inputs(builder.build_graph(outputs, output_structure=structure)), **settings)


def make_chain(*operations, shape=(9, 3), **settings):
    """An item of `operations` may also be "masking", or "new axis". A masked operation or a mean reads that mask."""

    def connect(builder, x):
        masks = []
        for operation in operations:
            if operation == "masking":
                x = builder.add_masking("masking", x, np.array(MASK_VALUE))
                masks = [x.mask]
            elif operation == "new axis":
                x = builder.add_slice("new axis", x, 1, None)
            else:
                reads_mask = getattr(operation, "is_masked", isinstance(operation, Reduce))
                (x,) = builder.add_node(operation, x, *masks * reads_mask)
        return [x]

    return make_model(connect, shape, **settings)
