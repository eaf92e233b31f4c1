"""What all factorisations share is enough to build others, on matrices that are not square."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import team
from pallas_kernels.linalg import reading, reflections, thread, writing
from pallas_kernels.linalg.crew import Crew
from pallas_kernels.linalg.layout import Layout
from pallas_kernels.linalg.products import update_and_multiply
from tests.support.helpers import assert_same, random
from tests.support.offline import CAN_COMPILE, compile_for_gpu

# Its crews sum through scratch, and leave threads spare.
TALL = Layout(37, 9, np.dtype(np.float32), crew_size=6, slots=5, team_size=128)
# Its crews sum by shuffles.
WIDE = Layout(3, 7, np.dtype(np.complex64), crew_size=8, slots=16, team_size=128)


def qr(layout, target, a):
    """The thin factors, by Householder reflections, with LAPACK's signs."""
    batch, m, n = a.shape
    steps, real = min(m, n), team.part_type(a.dtype)

    def body(member, a, q, r):
        crew = Crew(member, layout, batch)
        vectors, taus = member.scratch["vectors"], member.scratch["taus"]
        inside = crew.tile_columns < n

        def given(top):
            return reading.read_tile(crew, a, top, crew.live & inside & (top + crew.tile_rows < m))

        def replace_tiles(tile_at):
            crew.each_tile(m, lambda top, _: crew.store_tile(top, tile_at(top), inside), None)

        def vector_start(k):
            return layout.columns_start(crew.slot, steps) + k * layout.height

        def reflect(k, tau):
            v, all_columns = (vectors, vector_start(k)), {"read": n, "written": n}
            products = update_and_multiply(crew, m, [], v, **all_columns)
            factors = reflections.update_factors(crew.columns >= k, products, tau)
            update_and_multiply(crew, m, [(v, factors)], v, **all_columns)

        def clear_column(k, _):
            def copy(row, total):
                entry = member.load(crew.matrices, crew.place(row, k), (row >= k) & (row < m))
                member.store(vectors, vector_start(k) + row, entry)
                return total + team.abs_squared(entry)

            crew.barrier()
            corner = member.load(crew.matrices, crew.place(k, k), crew.seated)
            share = crew.share_range(layout.height, copy, team.constant(0, real))
            h = reflections.form(member, crew.join(member.stack([share]), side=0), corner)
            member.store(vectors, vector_start(k) + k, h.pivot, crew.rank == 0)
            member.store(taus, crew.slot * steps + k, h.tau, crew.rank == 0)
            crew.barrier()
            reflect(k, team.conjugate(h.tau))

        def extend_q(done, _):
            k = steps - 1 - done
            reflect(k, member.load(taus, crew.slot * steps + k))

        def upper(top, rows):
            return team.select(rows <= crew.tile_columns, crew.load_tile(top, inside), 0) * scale

        def basis(top, _):
            return team.select(scale > 0, crew.load_tile(top, inside), np.nan)

        scale, reciprocal = reading.fill_slot(crew, given, inside)
        replace_tiles(lambda top: crew.load_tile(top, inside) * reciprocal)
        member.loop(0, member.opaque(steps), 1, clear_column, None)
        writing.write_matrix(crew, r, (steps, n), crew.columns, upper)
        one = crew.down_columns(crew.filled(1, layout.dtype))
        replace_tiles(lambda top: team.select(top + crew.tile_rows == crew.tile_columns, one, 0))
        member.loop(0, member.opaque(steps), 1, extend_q, None)
        writing.write_matrix(crew, q, (m, steps), crew.columns, basis)

    scratch = {
        **layout.matrix_scratch,
        **layout.join_scratch,
        "vectors": layout.column_scratch(steps),
        "taus": team.Scratch((layout.slots, steps), a.dtype),
    }
    policy = team.TeamPolicy(team.ceil_div(batch, layout.slots), layout.team_size, scratch=scratch)
    outputs = {
        "q": jax.ShapeDtypeStruct((batch, m, steps), a.dtype),
        "r": jax.ShapeDtypeStruct((batch, steps, n), a.dtype),
    }
    return team.launch(body, policy, target, name="qr", inputs={"a": a}, outputs=outputs)


def transposed(target, a):
    """Through one thread's registers."""
    batch, columns, rows = a.shape

    def body(member, a, c):
        own = thread.Thread(member, batch, rows * columns)
        entries = own.read(a, rows * columns)
        vectors = [member.stack(entries[i * rows : (i + 1) * rows]) for i in range(columns)]
        own.write_columns(c, rows, vectors, range(columns))

    policy = thread.policy(batch, thread.writing_scratch(rows * columns, a.dtype))
    outputs = {"c": jax.ShapeDtypeStruct((batch, rows, columns), a.dtype)}
    return team.launch(body, policy, target, name="transpose", inputs={"a": a}, outputs=outputs)[0]


@pytest.mark.quick("interpret-tall")
@pytest.mark.races
@pytest.mark.parametrize("layout", [TALL, WIDE], ids=["tall", "wide"])
def test_a_crew_finds_a_qr_factorisation(layout, target):
    shape = layout.slots + 2, layout.rows, layout.columns  # The last team is not full.
    a = random(np.random.default_rng(0), shape, layout.dtype)
    scales = np.ones((len(a), 1, 1), np.float32)
    scales[1], scales[2] = 1e30, 1e-30  # Their squares are out of range.
    expected_q, expected_r = np.linalg.qr(a)
    a *= scales
    a[3, -1, -1] = expected_q[3] = expected_r[3] = np.nan

    q, r = jax.device_get(jax.jit(functools.partial(qr, layout, target))(a))

    np.testing.assert_allclose(q, expected_q, atol=5e-5)
    np.testing.assert_allclose(r / scales, expected_r, atol=5e-5)


@pytest.mark.races
def test_a_thread_moves_rectangular_matrices(target):
    rng, batch = np.random.default_rng(0), thread.TEAM_SIZE + 3
    a = random(rng, (batch, 4, 3), np.complex64)
    a[5] = np.nan
    assert_same(jax.jit(functools.partial(transposed, target))(a), a.mT)


@pytest.mark.skipif(not CAN_COMPILE, reason="needs JAX's CUDA plugin, which is for Linux")
@pytest.mark.parametrize(
    ("kernel", "shapes", "dtype"),
    [
        (functools.partial(qr, TALL), [(7, TALL.rows, TALL.columns)], TALL.dtype),
        (functools.partial(qr, WIDE), [(18, WIDE.rows, WIDE.columns)], WIDE.dtype),
        (transposed, [(131, 4, 3)], np.complex64),
    ],
    ids=["tall", "wide", "thread"],
)
def test_the_kernels_compile(kernel, shapes, dtype):
    on_gpu = functools.partial(kernel, team.Target(team.ASSUMED_DEVICE))
    with team.kernel_settings():
        compiled = compile_for_gpu(on_gpu, *((shape, dtype) for shape in shapes))
    assert "mosaic_gpu" in compiled.as_text()
