"""The packer on the layout that NVIDIA's real library reports, which it does with no GPU for a blank handle."""

import os

import numpy as np
import pytest

from pylstm.engines.gpu import library
from pylstm.support import cuda
from tests import models
from tests.compare import assert_close, assert_identical
from tests.gpu import harness
from tests.gpu.checks import load_on_gpu
from tests.gpu.double import native
from tests.gpu.test_library import require_file
from tests.process import run_isolated

# A library of the four calls that need a GPU. It links to the real one, in which all the others are found.
BLANK_HANDLE = """
static char blank[1 << 16];
extern "C" int cudnnCreate(void** handle) { return *handle = blank, 0; }
extern "C" int cudnnDestroy(void*) { return 0; }
extern "C" int cudnnSetStream(void*, void*) { return 0; }
extern "C" int cudnnSetDropoutDescriptor() { return 0; }
"""


def flatten_like_torch(cells):
    """Every matrix, then each cell's two biases. Here the second holds only what a GRU's reset gate scales."""
    tensors = [matrix for cell in cells for matrix in (cell.W, cell.R, cell.projection) if matrix is not None]
    for cell in cells:
        inner_bias = np.zeros_like(cell.recurrent_bias)
        if cell.kind == "gru":
            inner_bias[2 * cell.hidden_size :] = cell.recurrent_bias[2 * cell.hidden_size :]
        tensors += [cell.bias + cell.recurrent_bias - inner_bias, inner_bias]
    return np.concatenate([tensor.ravel() for tensor in tensors])


def pack_and_unpack(path, cases):
    with harness.use_doubles():
        os.environ[library.CUDNN_VARIABLE] = path
        for options in cases:
            model = load_on_gpu(models.make_model(3, 5, 2, "both", **options))
            spaces = model.executor.driver.groups[0]._combined_runner._cudnn_runner._weights._spaces
            ((layout, space),), cells = spaces.items(), model.weights.cells
            assert_close(space, flatten_like_torch(cells), 1e-6)
            matrices = [[cell.W, cell.R, None, None, cell.projection] for cell in cells]
            unpacked = [[None if m is None else cuda.get_cupy().empty(m.shape, "f4") for m in row] for row in matrices]
            layout.unpack_gradients(space, unpacked)
            assert_identical(*([m for row in rows for m in row if m is not None] for rows in (unpacked, matrices)))
            assert len(layout.blocks) == len(cells) * (4 + ("P" in options))  # one copy for each tensor
    return len(cases)


def test_weight_space_matches_torch():
    real = require_file("cudnn/lib/libcudnn.so.9")
    if not harness.get_skip_reason():
        pytest.skip("there is a GPU, on which the other tests use the real layout")
    path = native.build_shared_library(BLANK_HANDLE, "-Wl,--no-as-needed", str(real), f"-Wl,-rpath,{real.parent}")
    assert run_isolated(pack_and_unpack, path, [{}, {"P": 2}, {"kind": "gru"}]) == 3
