"""Compiles one time step into programs for the kernel. It needs numpy alone.

An importer writes the step in `primitives`, with the help of `functions`, `images` and `fourier`.
From there the step passes through these modules in order:

    lowering     flattens each row into `expressions`, with `rows`, `boxes`, `products`,
                 `contractions`, `convolution` and `integers`
    derivatives  adds the expressions of the gradient
    fusion       joins them into fewer and larger operations, some of them on `grids`
    assembly     writes the instructions, and gives them their phases and their memory

`evaluation` computes the primitives in numpy, and so defines what each one means.
"""
