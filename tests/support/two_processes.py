"""One of two processes that share a batch: `python -m tests.support.two_processes ADDRESS RANK`."""

import functools
import sys

import jax
import numpy as np
import scipy.signal
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def main(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

    import jaxgpuops as jgo
    from tests.support.operations import TAPS, X, assert_close

    def work(x, taps, implementation):
        smooth = functools.partial(jgo.convolve, x, mode="same", implementation=implementation)
        slope = jax.grad(lambda taps: (smooth(taps) ** 2).sum() / 2)(taps)
        return smooth(taps), jgo.eigvalsh(x, implementation=implementation), slope

    def convolve(taps):
        return scipy.signal.convolve(X, taps[None, None], "same")

    smooth, values = convolve(TAPS), np.linalg.eigvalsh((X + X.mT) / 2)
    expected = smooth, values, np.array([(smooth * convolve(unit)).sum() for unit in np.eye(3)])
    batch, whole = PartitionSpec("batch"), PartitionSpec()
    for how in "interpret", "reference":
        for style in "auto", "explicit", "shard_map":
            axis_type = AxisType.Explicit if style == "explicit" else AxisType.Auto
            mesh = jax.make_mesh((4,), ("batch",), (axis_type,))
            f = functools.partial(work, implementation=how)
            if style == "shard_map":
                f = jax.shard_map(
                    f, mesh=mesh, in_specs=(batch, whole), out_specs=(batch, batch, whole)
                )
            x = jax.make_array_from_callback(X.shape, NamedSharding(mesh, batch), X.__getitem__)
            with jax.set_mesh(mesh):
                compiled = jax.jit(f).lower(x, TAPS).compile()
                results = compiled(x, TAPS)
            assert not x.is_fully_addressable and "all-gather" not in compiled.as_text()
            for result, answer in zip(results, expected, strict=True):
                for shard in result.addressable_shards:
                    assert_close(shard.data, answer[shard.index])
            print("checked", how, style)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
