"""Random functions of one sample: graphs of steps over small arrays, real or complex.

Every step keeps its values and slopes near one. Branches and indices read only the operands, so
that no rounding error can change them.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

import jaxgpuops as jgo

SHAPES = (), (), (1,), (2,), (3,), (3,), (4,), (5,), (2, 2), (2, 3), (3, 3), (1, 3), (2, 1, 2)


@dataclasses.dataclass(frozen=True)
class Given:
    """What a step may read besides the two earlier values that it takes."""

    first: jax.Array  # The first operand.
    number: jax.Array  # An integer, from -2 to 7.
    table: jax.Array  # Two columns, and perhaps too many rows for a thread.


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    function: Callable  # Of (given, x, y).
    sources: tuple[int, int]


def _like(y, x):
    return jnp.resize(y, x.shape)


def _small(x):
    return x / jnp.sqrt(1 + (x * x.conj()).real)


@jax.custom_jvp
def _with_a_rule(x):
    return jnp.sin(x)


_with_a_rule.defjvp(lambda xs, ts: (_with_a_rule(*xs), ts[0] * xs[0]))

OF_ANY = {
    "sin": jnp.sin,
    "cos": jnp.cos,
    "exp": jnp.exp,
    "tanh": lambda x: jnp.tanh(x / 2),
    "log": lambda x: jnp.log(2 + x),
    "sqrt": lambda x: jnp.sqrt(2 + x),
    "power": lambda x: (2 + x) ** -1.5,
    "cube": lambda x: x**3,
    "conj": jnp.conj,
    "imag": lambda x: x.imag - x.real,
    "abs": lambda x: abs(x + 2),
    "custom_jvp": _with_a_rule,
    "remat": jax.checkpoint(lambda x: x * jnp.sin(x)),
}
OF_REALS = {
    "abs": abs,
    "arctan": jnp.arctan,
    "erf": lax.erf,
    "expm1": jnp.expm1,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "clip": lambda x: jnp.clip(x, -0.37, 0.59),
    "softmax": lambda x: jax.nn.softmax(x.ravel()),
    "sort": lambda x: jnp.sort(jnp.atleast_1d(x), 0),
    "median": jnp.median,
    "max": lambda x: jnp.atleast_1d(x).max(-1),
    "cummin": lambda x: lax.cummin(x.ravel()),
    "top_k": lambda x: lax.top_k(x.ravel(), min(2, x.size))[0],
}
OF_TWO = {
    "add": lambda x, y: x + _like(y, x),
    "subtract": lambda x, y: x - y.mean(),
    "multiply": lambda x, y: x * _like(y, x),
    "divide": lambda x, y: x / (2 + _like(y, x)),
    "minimum": lambda x, y: jnp.minimum(x.real, _like(y, x).real),
    "arctan2": lambda x, y: jnp.arctan2(x.real, 2 + _like(y, x).real),
    "complex": lambda x, y: lax.complex(x.real, _like(y, x).real),
    "matmul": lambda x, y: jnp.resize(x, (2, 3)) @ jnp.resize(y, (3, 2)) / 2,
    "einsum": lambda x, y: jnp.einsum("ab,abc->ca", jnp.resize(x, (2, 2)), jnp.resize(y, (2,) * 3)),
    "vdot": lambda x, y: jnp.vdot(x, _like(y, x)) / x.size,
    "outer": lambda x, y: jnp.outer(x.ravel()[:3], y.ravel()[-2:]),
    "cross": lambda x, y: jnp.cross(jnp.resize(x, 3), jnp.resize(y, 3)),
    "concatenate": lambda x, y: jnp.concatenate([x.ravel()[:4], y.ravel()[::-2]]),
}
OF_AXES = {
    "transpose": lambda x, axis: jnp.moveaxis(x, axis, 0),
    "flip": jnp.flip,
    "roll": lambda x, axis: jnp.roll(x, 1, axis),
    "mean": jnp.mean,
    "prod": jnp.prod,
    "var": jnp.var,
    "cumsum": lambda x, axis: jnp.cumsum(x, axis) / 2,
    "cumprod": jnp.cumprod,
    "norm": lambda x, axis: jnp.linalg.norm(x + 2, axis=axis) / 4,
    "pad": lambda x, axis: jnp.pad(x.ravel()[:4], (1, 2), "wrap" if axis else "constant"),
}


def _pair(given):
    return jnp.stack([given.number, 3 - given.number])


def _order(given):
    return jnp.argsort(jnp.resize(given.first.real, 4))


def _update(given, x, y):
    return lax.dynamic_update_slice(_like(x + y.mean(), x).ravel(), _one(x, y), (given.number,))


def _one(x, y):
    return (x.mean() * y.mean()).reshape(1)


INDEXING = {
    "index": lambda g, x, y: jnp.atleast_1d(x)[g.number],
    "take": lambda g, x, y: x.ravel().at[_pair(g)].get(mode="fill", fill_value=0.5),
    "argsort": lambda g, x, y: jnp.resize(x, 4)[_order(g)],
    "argmax": lambda g, x, y: x.ravel()[g.first.real.argmax() % x.size],
    "slice": lambda g, x, y: lax.dynamic_slice(jnp.resize(x, 6), (g.number,), (3,)),
    "update": _update,
    "add at": lambda g, x, y: (x.ravel() * y.mean()).at[_pair(g)].add(_one(x, y)),
    "set at": lambda g, x, y: (x.ravel() + y.mean()).at[g.number].set(_one(x, y)[0]),
    "where": lambda g, x, y: jnp.where(_like(g.first.real, x) > 0, x, _like(y, x)),
    "table row": lambda g, x, y: g.table[g.number * 7] * x.mean(),
    "table pair": lambda g, x, y: g.table.at[_pair(g) * 9, 1].get(mode="fill", fill_value=0),
    "whole table": lambda g, x, y: x * g.table[:9].mean(),
}


def _turn(x, y):
    return _small(x * _like(y, x) + 0.5)


def _scan(given, x, y):
    def step(carry, each):
        return _turn(carry, each), carry.mean()

    last, means = lax.scan(step, _turn(x, y), jnp.resize(y, 3), reverse=x.ndim == 1)
    return means + last.mean()


CONTROL = {
    "cond": lambda g, x, y: lax.cond(
        g.first.real.max() > 0.3, _turn, lambda x, y: x + _like(y, x), x, y
    ),
    "switch": lambda g, x, y: lax.switch(g.number, [jnp.sin, jnp.negative, jnp.square], x),
    "fori_loop": lambda g, x, y: lax.fori_loop(0, 3, lambda _, z: _turn(z, y), _turn(x, y)),
    "scan": _scan,
    "jit": lambda g, x, y: jax.jit(_turn)(x, y),
    "vmap": lambda g, x, y: jax.vmap(_turn, (0, None))(jnp.atleast_1d(x), y),
    "grad": lambda g, x, y: jax.grad(lambda x: _turn(x, y).real.sum())(x),
}
UNDIFFERENTIATED = {
    "while_loop": lambda g, x, y: lax.fori_loop(0, g.number, lambda _, z: _turn(z, y), _turn(x, y)),
}


def _spaced(a):
    """Its eigenvalues and singular values are a half apart, and far from zero."""
    return a / (4 * len(a)) + jnp.diag(jnp.arange(1, len(a) + 1, dtype=a.real.dtype))


def _hermitian(a):
    return _spaced((a + a.conj().T) / 2)


def _projector(vectors):
    return jnp.outer(vectors[:, 0], vectors[:, 0].conj())


def _polar(a):
    u, s, vh = jnp.linalg.svd(_spaced(a), full_matrices=False)
    return u @ vh * s[0] / len(a)


def _qr(a):
    q, r = jnp.linalg.qr(_spaced(a)[::-1])
    return _projector(q) + r.conj().T @ r / len(a) ** 2


# Of a matrix and a vector. None depends on a vector's phase.
LINEAR_ALGEBRA = {
    "solve": lambda a, b: jnp.linalg.solve(_spaced(a)[::-1], b),
    "inv": lambda a, b: jnp.linalg.inv(_spaced(a)[::-1]),
    "det": lambda a, b: jnp.linalg.det(_spaced(a)[::-1] / 2),
    "slogdet": lambda a, b: jnp.multiply(*jnp.linalg.slogdet(_spaced(a)[::-1])),
    "cholesky": lambda a, b: jnp.linalg.cholesky(_hermitian(a)),
    "cho_solve": lambda a, b: jax.scipy.linalg.solve(_hermitian(a), b, assume_a="pos"),
    "solve_triangular": lambda a, b: jax.scipy.linalg.solve_triangular(_spaced(a), b, "T", True),
    "eigh": lambda a, b: _projector(jnp.linalg.eigh(_hermitian(a))[1]),
    "svd": lambda a, b: _polar(a),
    "qr": lambda a, b: _qr(a),
    "jgo.eigvalsh": lambda a, b: jgo.eigvalsh(_hermitian(a)) / len(a),
    "jgo.eigh": lambda a, b: _projector(jgo.eigh(_hermitian(a))[1]),
    "jgo.sqrtmh": lambda a, b: jgo.sqrtmh(_hermitian(a)),
}


def _draw_step(context, may_factor):
    """A name, and a function of (given, x, y)."""
    n, axis = context.pick(2, 3) if context.order < 2 else 2, int(context.rng.integers(3))

    def along(f, x):
        return f(jnp.atleast_1d(x), axis % max(x.ndim, 1))

    control = CONTROL if context.order else CONTROL | UNDIFFERENTIATED
    kinds = [
        (OF_ANY, lambda f, g, x, y: f(x)),
        (OF_REALS, lambda f, g, x, y: f(x.real)),
        *[(OF_TWO, lambda f, g, x, y: f(x, y))] * 2,
        (OF_AXES, lambda f, g, x, y: along(f, x)),
        (INDEXING, lambda f, g, x, y: f(g, x, y)),
        (control, lambda f, g, x, y: f(g, x, y)),
    ]
    if may_factor:
        kinds.append(
            (LINEAR_ALGEBRA, lambda f, g, x, y: f(jnp.resize(x, (n, n)), jnp.resize(y, n)))
        )
    functions, call = context.pick(*kinds)
    name = context.pick(*functions)
    return name, lambda *arguments: call(functions[name], *arguments)


def draw_steps(context, operands, count):
    """Each step takes the one before it, or at times any earlier value, and one other."""
    steps = []
    for known in range(operands, operands + count):
        has_factored = any(step.name in LINEAR_ALGEBRA for step in steps)
        x, y = (int(i) for i in context.rng.integers(known, size=2))
        sources = known - 1 if steps and context.chance(0.7) else x, y
        steps.append(Step(*_draw_step(context, not has_factored), sources))
    return steps


def evaluate(steps, given, operands):
    """The operands, and then each step's value. No part of any is larger than one."""
    values = list(operands)
    for step in steps:
        value = step.function(given, *(values[i] for i in step.sources))
        values.append(value if step.name in KEEP_THEIR_SIZE else _small(value))
    return values


KEEP_THEIR_SIZE = {
    *("conj", "cube", "relu", "clip", "softmax", "sort", "median", "max", "cummin", "top_k"),
    *("multiply", "divide", "minimum", "vdot", "outer", "concatenate"),
    *("transpose", "flip", "roll", "mean", "prod", "cumprod", "pad", "jit", "vmap", "fori_loop"),
    *("index", "take", "argsort", "argmax", "slice", "where", "table row", "table pair"),
}
