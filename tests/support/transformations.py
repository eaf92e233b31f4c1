"""Transformations of a layer's function of (x, w, bias, ...), to compare two forms of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.helpers import run


def loss_of(f):
    return lambda *operands: jnp.sin(f(*operands)).sum()


def gradients_of(loss):
    return lambda *operands: jax.grad(loss, range(len(operands)))(*operands)


def squared_gradient(loss):
    return lambda *operands: sum((g * g).sum() for g in gradients_of(loss)(*operands))


def mapped(f, place):
    """Over three multiples of one operand."""

    def of_multiples(*operands):
        def with_factor(factor):
            return f(*(factor * x if i == place else x for i, x in enumerate(operands)))

        return jax.vmap(with_factor)(jnp.float32([1, 2, -1]))

    return of_multiples


def in_a_loop(f):
    return lambda *xs: jax.lax.map(lambda factor: f(factor * xs[0], *xs[1:]), jnp.float32([1, 2]))


TRANSFORMS = {
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs),
    "jvp of jvp": lambda f: jax.jacfwd(jax.jacfwd(loss_of(f), 1), 2),
    "grad of jvp": lambda f: gradients_of(loss_of(lambda *xs: jax.jvp(f, xs, xs)[1])),
    "data alone": lambda f: jax.grad(loss_of(f), 0),
    "weights alone": lambda f: jax.grad(loss_of(f), 1),
    "bias alone": lambda f: jax.grad(loss_of(f), 2),
    "second": lambda f: gradients_of(squared_gradient(loss_of(f))),
    "second in the data": lambda f: jax.hessian(loss_of(f)),
    "reverse twice in the bias": lambda f: jax.jacrev(jax.grad(loss_of(f), 2), 2),
    "third": lambda f: gradients_of(squared_gradient(squared_gradient(loss_of(f)))),
    "jacrev": lambda f: jax.jacrev(f, (0, 1, 2)),
    "remat": lambda f: gradients_of(loss_of(jax.checkpoint(f))),
    "scan": lambda f: gradients_of(loss_of(in_a_loop(f))),
    "transposed twice": lambda f: lambda *xs: jax.linear_transpose(jax.vjp(f, *xs)[1], f(*xs))(xs),
    "grad of vmap of x": lambda f: gradients_of(loss_of(mapped(f, 0))),
    "grad of vmap of w": lambda f: gradients_of(loss_of(mapped(f, 1))),
    "grad of vmap of bias": lambda f: gradients_of(loss_of(mapped(f, 2))),
    "vmap of grad": lambda f: mapped(gradients_of(loss_of(f)), 0),
    "vmap of grad of a sum": lambda f: mapped(gradients_of(lambda *xs: f(*xs).sum()), 1),
}


def check_transformed(name, ours, plain, operands, implementation):
    def transformed(*operands, **how):
        return TRANSFORMS[name](functools.partial(ours, **how))(*operands)

    results = run(transformed, *operands, implementation=implementation)
    expected = jax.jit(TRANSFORMS[name](plain))(*operands)
    for result, values in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        np.testing.assert_allclose(result, values, 0, 2e-5 * np.abs(values).max(), strict=True)
