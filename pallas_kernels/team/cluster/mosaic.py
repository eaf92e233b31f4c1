"""A cluster on the GPU. A mailbox is an mbarrier, whose phase ends when a turn's bytes are in."""

import dataclasses

import jax
from jaxlib.mlir import ir

from pallas_kernels.team import ptx
from pallas_kernels.team.cluster.member import ClusterMember
from pallas_kernels.team.member import Buffer
from pallas_kernels.team.mosaic import MosaicMember, Registers, as_words, in_each_thread
from pallas_kernels.team.values import Value

_MAILBOX_BYTES = 8
_WAIT = """{ .reg .pred done;
again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], $1;
@!done bra again; }"""


def _in_team(address: ir.Value, rank: ir.Value) -> ir.Value:
    text = "mapa.shared::cluster.u32 $0, $1, $2;"
    return ptx.inline(text, [address, rank], [address.type], pure=True)[0]


def _cluster_barrier() -> None:
    ptx.inline("barrier.cluster.arrive; barrier.cluster.wait;", [])


@dataclasses.dataclass(kw_only=True)
class MosaicClusterMember(ClusterMember, MosaicMember):
    def _send(
        self, turn: Value, rank: Value, buffer: Buffer, index: Value, chunk: Value, mask: Value
    ) -> None:
        def emit(
            base: ir.Value,
            mailboxes: ir.Value,
            words: list[Registers],
            parts: list[Registers],
            mask: Registers,
        ) -> None:
            (side,), (rank,), (index,) = words
            mailbox = _in_team(ptx.advance(mailboxes, side, _MAILBOX_BYTES), rank)
            address = _in_team(ptx.advance(base, index, buffer.dtype.itemsize), rank)
            values = [register for entry in zip(*parts, strict=True) for register in entry]
            text = (
                "@$2 st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
                f".v{len(values)}.b{128 // len(values)} [$0], "
                f"{ptx.register_list(3, len(values))}, [$1];"
            )
            ptx.inline(text, [address, mailbox, *mask, *values])

        index = index if buffer.start is None else buffer.start + index
        operands = as_words([turn & 1, rank, index]), jax.tree.leaves(chunk), mask
        in_each_thread(emit, *operands, writes=[buffer, self.scratch["mailboxes"]])

    def _receive(self, turn: Value, byte_count: Value) -> None:
        def emit(mailboxes: ir.Value, words: list[Registers], leads: Registers) -> None:
            (side,), (parity,), (count,) = words
            mailbox = ptx.advance(mailboxes, side, _MAILBOX_BYTES)
            expect = "@$2 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
            ptx.inline(expect, [mailbox, count, *leads])
            ptx.inline(_WAIT, [mailbox, parity])

        words = as_words([turn & 1, (turn >> 1) & 1, byte_count])
        in_each_thread(emit, words, self.lane == 0, writes=[self.scratch["mailboxes"]])

    def open_mailboxes(self) -> None:
        def emit(mailboxes: ir.Value, leads: Registers) -> None:
            for side in range(2):
                mailbox = ptx.advance(mailboxes, side, _MAILBOX_BYTES)
                ptx.inline("@$1 mbarrier.init.shared::cta.b64 [$0], 1;", [mailbox, *leads])
            _cluster_barrier()

        in_each_thread(emit, self.lane == 0, writes=[self.scratch["mailboxes"]])

    def close_mailboxes(self) -> None:
        in_each_thread(_cluster_barrier)
