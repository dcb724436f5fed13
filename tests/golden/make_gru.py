"""Writes the golden GRUs of torch, Paddle and cuDNN's flat vector.

python tests/golden/make_gru.py torch_grus     # or paddle_grus, under paddlepaddle 2.6 and again under 3
python tests/golden/make_gru.py cudnn_vector   # needs tensorflow-cpu and tf-keras
"""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from make import X, create_case, redact_directories, sample_uniform


def torch_grus():
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    x, gru, cell = (
        torch.from_numpy(X),
        torch.nn.GRU(5, 3, 2, batch_first=True, bidirectional=True),
        torch.nn.GRUCell(5, 4),
    )
    steps = [None]
    for t in range(X.shape[1]):
        steps.append(cell(x[:, t], steps[-1]))
    checks = ({"name": "encoder"}, gru(x)[0]), ({"name": "cell"}, torch.stack(steps[1:], 1))
    torch.save(
        torch.nn.ModuleDict({"encoder": gru, "cell": cell}).state_dict(),
        create_case("torch_gru", "torch", "model.pt", *checks),
    )


def paddle_grus():
    """A GRU that is called twice and feeds an LSTM, as parameters and as an inference model."""
    import paddle

    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.lower, self.upper = paddle.nn.GRU(5, 3, 2, "bidirect"), paddle.nn.LSTM(6, 4)

        def forward(self, x):
            return self.upper(self.lower(x)[0])[0], self.lower(x[:, 1:])[0]

    paddle.seed(0)
    net, backwards, x = Net(), paddle.nn.RNN(paddle.nn.GRUCell(5, 4), is_reverse=True), paddle.to_tensor(X)
    net.eval()
    major, y = paddle.__version__[0], net.lower(x)[0]
    checks = ({"name": "lower"}, y), ({"name": "backwards", "reverse": True}, backwards(x)[0])
    state = paddle.nn.LayerDict({"net": net, "backwards": backwards}).state_dict()
    paddle.save(state, create_case(f"paddle{major}_gru", "paddlepaddle", "model.pdparams", *checks))
    source = "model.pdmodel" if major == "2" else "model.json"
    path = create_case(f"paddle{major}_gru_inference", "paddlepaddle", source, ({"name": "gru"}, y))
    static = paddle.jit.to_static(net, [paddle.static.InputSpec([None, None, 5])], full_graph=True)
    paddle.jit.save(static, os.path.splitext(path)[0])
    redact_directories(path)


def cudnn_vector():
    """The vector that Keras hands to cuDNN for a GRU, caught on its way there, and what that layer gives on a CPU."""
    import tensorflow as tf
    import tf_keras
    from tf_keras.src.layers.rnn import gru

    layer = tf_keras.layers.GRU(4, return_sequences=True)
    layer.build(X.shape)
    layer.set_weights([sample_uniform(weight.shape) for weight in layer.get_weights()])
    with mock.patch.object(gru.tf.raw_ops, "CudnnRNNV3", side_effect=InterruptedError) as cudnn:
        try:
            gru.gpu_gru(X, tf.zeros((3, 4)), *layer.weights, None, False, False, None, True)
        except InterruptedError:
            vector = cudnn.call_args.kwargs["params"]
    np.savez(Path(__file__).with_name("cudnn_gru.npz"), vector=vector, x=X, y=layer(X))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
