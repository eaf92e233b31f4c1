"""Derivatives of a function from operands to a list of arrays: by JAX, and by differences."""

import jax

# Each is its steps, innermost first.
KINDS = {
    "none": (),
    "jvp": ("jvp",),
    "vjp": ("vjp",),
    "jvp of jvp": ("jvp", "jvp"),
    "jvp of vjp": ("vjp", "jvp"),
    "vjp of jvp": ("jvp", "vjp"),
}
SHARES = 0.5, 0.14, 0.29, 0.02, 0.03, 0.02


def _in_some(f, operands, indices):
    def partial(*moved):
        changes = dict(zip(indices, moved, strict=True))
        return f(*(changes.get(i, x) for i, x in enumerate(operands)))

    return partial, [operands[i] for i in indices]


def pushed(f, tangents):
    """`tangents` maps an operand's index to its direction."""
    return lambda *operands: jax.jvp(*_in_some(f, operands, tangents), list(tangents.values()))[1]


def pulled(f, indices, cotangents):
    def gradients(*operands):
        partial, primals = _in_some(f, operands, indices)
        return list(jax.vjp(partial, *primals)[1](cotangents))

    return gradients


def differenced(f, directions, step):
    """`pushed` in NumPy. With no step, it is exact for a polynomial of degree two."""
    if step is None:
        stencil = {1: 1 / 2, -1: -1 / 2}
    else:  # Of fourth order.
        stencil = {k * step: c / (12 * step) for k, c in {1: 8, -1: -8, 2: -1, -2: 1}.items()}

    def slopes(*operands):
        def term(distance, weight):
            moved = (
                x + distance * directions[i] if i in directions else x
                for i, x in enumerate(operands)
            )
            return [weight * y for y in f(*moved)]

        return [sum(terms) for terms in zip(*map(term, stencil, stencil.values()), strict=True)]

    return slopes
