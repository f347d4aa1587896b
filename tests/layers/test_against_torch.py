import keras
import numpy as np
import pytest
from support import (
    TOLERANCE,
    assert_close,
    normal,
    outputs_and_gradients,
    reference,
    to_numpy,
    to_tensor,
)

import keras_rnn
from keras_rnn import weights

torch = pytest.importorskip("torch", reason="needs PyTorch, the oracle")


def to_keras_order(tensor, is_gru):
    """Written out here, so that the oracle does not go through our converter."""
    array = tensor.detach().numpy()
    if is_gru:
        r, z, n = np.split(array, 3)
        array = np.concatenate([z, r, n])
    return array.T


@pytest.mark.release(but=27)
@pytest.mark.integration
@pytest.mark.parametrize("units", [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["GRU", "LSTM", "SimpleRNN"])
def test_outputs_and_gradients_around_the_vector_width(name, dtype, units, on_both_paths):
    batch, steps, features, is_gru = units % 7 + 1, 6, 35 - units, name == "GRU"
    torch.manual_seed(units)
    module = getattr(torch.nn, name.removeprefix("Simple"))(features, units, batch_first=True)
    module = module.to(getattr(torch, dtype))

    def keras_arrays(tensors, merge):
        kernel, recurrent_kernel, *biases = (to_keras_order(t, is_gru) for t in tensors)
        return [kernel, recurrent_kernel, np.stack(biases) if is_gru else merge(*biases)]

    x = normal(batch, steps, features, dtype=dtype)
    states = [normal(batch, units, seed=i, dtype=dtype) for i in range(2 if name == "LSTM" else 1)]
    inputs = [torch.tensor(array, requires_grad=True) for array in (x, *states)]
    given = [state[None] for state in inputs[1:]]
    y, final = module(inputs[0], given if name == "LSTM" else given[0])
    outputs = [y, *(state[0] for state in keras.tree.flatten(final))]
    loss = sum(
        (output * torch.tensor(normal(*output.shape, seed=2 + i, dtype=dtype))).sum()
        for i, output in enumerate(outputs)
    )
    loss.backward()
    gradients = keras_arrays([p.grad for p in module.parameters()], merge=lambda first, _: first)
    expected = [*(t.detach() for t in outputs), *(t.grad for t in inputs), *gradients]
    expected = [e.numpy() if torch.is_tensor(e) else e for e in expected]

    def check(source=keras_rnn):
        layer = getattr(source, name)(units, return_sequences=True, return_state=True, dtype=dtype)
        layer.build(x.shape)
        layer.set_weights(keras_arrays(module.parameters(), merge=np.add))
        assert_close(outputs_and_gradients(layer, x, states), expected, TOLERANCE[dtype])

    check(keras.layers)
    on_both_paths(check)


def test_the_reference_gru_step(on_both_paths):
    case = {name: np.array(value) for name, value in reference("gru_cell").items()}
    w = weights.from_canonical(*(case[n] for n in ("w_input", "w_recur", "b_input", "b_recur")))
    layer = weights.to_keras(w)
    x, h = to_tensor(case["input"]), to_tensor(case["hidden"])

    def check():
        results = [
            layer(x[:, None], initial_state=h),
            layer.cell(x, [h])[0],
            w.run(case["input"][:, None], case["hidden"])[:, 0],
        ]
        for result in results:
            np.testing.assert_allclose(to_numpy(result), case["next_hidden"], rtol=0, atol=1e-10)

    on_both_paths(check)
