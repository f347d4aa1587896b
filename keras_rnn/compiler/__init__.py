"""From one step of a cell to step programs. A cell passes through the modules in this order:

    tracing      one call of the cell, as TensorFlow's operations
    lowering     those that depend on the input or a state, as `expressions`, by the `rules`
    derivatives  the expressions of the gradient
    fusion       fewer and larger operations
    assembly     instructions, their phases and their memory

Beside `lowering`, `growth` computes shapes and positions, and `integers` proves that floats hold
the cell's integers. `attributes`, with `reach`, notices what the cell changes in Python, and
`own_gradients` examines its custom gradients.

`compilation` leads it through them, and checks the result. For a frozen model, `inference` takes
the place of `lowering`, and has the `inference_rules` too.
"""
