"""`zero_pad`, `to_blocked` and `from_blocked`."""

import functools
import math

import numpy as np

import jaxgpuops as jgo
from tests.fuzz import selection
from tests.fuzz.problem import Problem
from tests.support.blocked_layouts import offsets, random_layout

# Some of oneDNN's names, with the generic tags that it defines them as.
NAMED = {
    "nChw16c": "aBcd16b",
    "nCw8c": "aBc8b",
    "nCdhw32c": "aBcde32b",
    "NChw16n16c": "ABcd16a16b",
    "OIhw4i16o4i": "ABcd4b16a4b",
    "gOIhw16i16o": "aBCde16c16b",
    "Ohwi16o": "Acdb16a",
    "ldOi32o": "abDc32d",
    "ldgOI32o4i": "abdEC32e4c",
}


def _layouts(context):
    """A layout, and the same with a generic tag."""
    while True:
        if context.chance(0.6):
            layout = generic = random_layout(context.rng, context.pick(9, 40, 300))
        else:
            name = context.pick(*NAMED)
            letters = sorted(set(filter(str.isalpha, NAMED[name].lower())))
            shape = [context.size(1, 100 if c.upper() in NAMED[name] else 14) for c in letters]
            shape[-1] *= context.chance(0.95)
            layout, generic = (jgo.BlockedLayout(tag, shape) for tag in (name, NAMED[name]))
        if math.prod(layout.physical_shape) * context.copies <= 300_000:
            return layout, generic


def draw(context):
    name = context.pick(*["zero_pad"] * 4, "to_blocked", "from_blocked")
    (layout, generic), dtype = _layouts(context), selection.draw_dtype(context)
    places = offsets(generic) if all(layout.shape) else np.zeros(layout.shape, int)

    def answer(x):
        logical = x if name == "to_blocked" else x.ravel()[places]
        if name == "from_blocked":
            return logical
        y = np.zeros(math.prod(layout.physical_shape), x.dtype)
        y[places] = logical
        return y.reshape(layout.physical_shape)

    shape = layout.shape if name == "to_blocked" else layout.physical_shape
    return Problem(
        name,
        {"layout": layout},
        [selection.data(context, "x", shape, dtype)],
        functools.partial(getattr(jgo, name), layout=layout),
        answer,
        [dtype],
        launches=name == "zero_pad" and layout.padded_shape != layout.shape,
        **selection.exact_sums(context, dtype, 1).accuracy(),
    )
