"""The one primitive factory: it turns an operation's definition into a JAX primitive."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, xla

import jaxgpuops
from jaxgpuops._core import alignment, batch_rule, compat, sharding, wide
from jaxgpuops._core.choice import Implementation, Setting, choose
from jaxgpuops._core.sharding import division
from pallas_kernels import team


class Plan(Protocol):
    """A kernel's launch plan, which prints as one line."""

    @property
    def kernel(self) -> str: ...

    @property
    def reason(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class Detour:
    """Another algorithm, in plain lax, that stands in for both the kernel and the reference."""

    name: str
    reason: str
    compute: Callable[..., Sequence[jax.Array]]


# The kernel's plan and target, or the reason to use the reference.
Decision = tuple[Plan, team.Target] | str


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """Call it as `operation(*operands, implementation=..., **params)`; it returns a list.

    Each function below also gets the static `params` as keywords. All must accept extra leading
    axes on every operand and result, which is how `vmap` becomes a single launch.
    """

    name: str
    # (*operands) -> a ShapeDtypeStruct for each result.
    result_types: Callable[..., Sequence[jax.ShapeDtypeStruct]]
    # (*operands) -> the axes whose slices are independent, at the same place in every result, and
    # in each operand that doesn't broadcast along them. Devices divide the work there.
    batch_axes: Callable[..., Sequence[int]]
    # (*operands) -> results, in plain lax.
    reference: Callable[..., Sequence[jax.Array]]
    # (target, *operands) -> a Plan.
    plan: Callable[..., Plan]
    # (plan, target, *operands) -> results.
    kernel: Callable[..., Sequence[jax.Array]]
    # (primals, tangents, implementation) -> (results, their tangents). A zero tangent is None.
    jvp: Callable[..., tuple[Sequence[jax.Array], Sequence[jax.Array | None]]]
    # (cotangents, *operands, implementation) -> a cotangent for each undefined operand, else None.
    transpose: Callable[..., Sequence[jax.Array | None]] | None = None
    # (*operands) -> the axes of the operands that the results are sums along, with a size of one.
    # An operation that has some takes its results' type as the param `dtype`.
    summed_axes: Callable[..., Sequence[int]] = lambda *operands, **params: ()
    # (*operands) -> whether the compiler would gather a sharded batch for the reference or detour.
    lax_gathers: Callable[..., bool] = lambda *operands, **params: False
    # (*operands) -> why there is no kernel for them, or None.
    unsupported: Callable[..., str | None] = lambda *operands, **params: None
    # (device, *operands) -> why "auto" should leave them to the reference, or None.
    slower: Callable[..., str | None] = lambda device, *operands, **params: None
    # (setting, decision, *operands) -> a Detour to take in place of that decision, or None.
    detour: Callable[..., Detour | None] = lambda setting, decision, *operands, **params: None
    # Params that only `jvp` and `transpose` read. An eager call gets None, and so compiles once.
    rule_params: tuple[str, ...] = ()
    # Whether a leading axis of one broadcasts, so that vmap needn't copy an unmapped operand.
    broadcasts: bool = False
    # Whether the result is sharded as the first operand is on every axis, batch or not.
    keeps_sharding: bool = False
    # Under shard_map, whether to make all operands vary alike. Results vary as the first does.
    varies_alike: bool = True
    # Whether the interpreter is the reference. `reference` then gets only empty or symbolic sizes.
    interprets: bool = False
    # Whether `reference` also gets `setting`, to suit its method to where it will run.
    reference_takes_setting: bool = False
    # Whether what `slower` leaves to the reference goes on to cuDNN.
    calls_cudnn: bool = False
    # Whether the kernel overwrites the first operand, and so gains nothing if XLA must copy that.
    in_place: bool = False

    _primitive: Primitive = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        primitive = OperationPrimitive(self)
        object.__setattr__(self, "_primitive", primitive)
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        batch_rule.register(primitive, self, self.broadcasts)
        ad.primitive_jvps[primitive] = self._differentiate
        if self.transpose:
            ad.primitive_transposes[primitive] = self._transpose
        lowered = primitive
        if self.in_place:
            # Only an uncached rule sees where its operands come from. A twin's rules stay cached.
            lowered = OperationPrimitive(self)
            lowered.def_abstract_eval(self._abstract_eval)
            rule = functools.partial(_lower_in_place, lowered)
            mlir.register_lowering(primitive, rule, cacheable=False)
        mlir.register_lowering(lowered, functools.partial(self._lower, False))
        mlir.register_lowering(lowered, functools.partial(self._lower, True), platform="cuda")

    def __call__(
        self, *operands: jax.Array, implementation: Implementation, **params: Any
    ) -> list[jax.Array]:
        alike = sharding.vary_alike(operands) if self.varies_alike else operands
        return self._primitive.bind(*alike, implementation=implementation, **params)

    def _run_eagerly(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        params.update(dict.fromkeys(self.rule_params))
        return xla.apply_primitive(self._primitive, *map(alignment.aligned, operands), **params)

    def decide(
        self,
        setting: Setting,
        operands: Sequence[Any],
        implementation: Implementation,
        **params: Any,
    ) -> Decision | Detour:
        choice = self._choose(setting, operands, implementation, params)
        if isinstance(choice, str):
            decision: Decision = choice
        elif implementation == "auto" and (why := self.slower(choice.device, *operands, **params)):
            decision = why
        else:
            decision = self.plan(choice, *operands, **params), choice
        return self.detour(setting, decision, *operands, **params) or decision

    def divide(
        self,
        setting: Setting,
        operands: Sequence[Any],
        implementation: Implementation,
        **params: Any,
    ) -> division.Division | None:
        """How to run on each device's shard, or None to leave the whole to the compiler."""
        results = self.result_types(*operands, **params)
        if not setting.partitioned or not _can_launch([*operands, *results]):
            return None
        # The compiler calls back to Python, which no export can hold, and GSPMD would abort on.
        if (setting.exporting or not compat.uses_shardy()) and not division.is_explicit(operands):
            return None

        def long(axes: Sequence[int], arrays: Sequence[Any]) -> dict[int, int]:
            return {a: x.shape[a] for a in axes for x in arrays if a < x.ndim and x.shape[a] > 1}

        batch = long(self.batch_axes(*operands, **params), results)
        summed = long(self.summed_axes(*operands, **params), operands)
        alone = dataclasses.replace(setting, partitioned=False)
        has_kernel = not isinstance(self._choose(alone, operands, implementation, params), str)
        # A reference's sums would be an all-reduce in each turn of its loop.
        if has_kernel or summed or self.lax_gathers(*operands, **params):
            return division.Division(batch, summed)
        return None

    def _choose(
        self,
        setting: Setting,
        operands: Sequence[Any],
        implementation: Implementation,
        params: dict[str, Any],
    ) -> team.Target | str:
        arrays = [*operands, *self.result_types(*operands, **params)]
        unsupported = functools.partial(self.unsupported, *operands, **params)
        choice = choose(self.name, implementation, setting, arrays, unsupported)
        if self.interprets and isinstance(choice, str) and _can_launch(arrays):
            return setting.target(interpret=True)
        return choice

    def _abstract_eval(
        self, *operands: Any, implementation: Implementation, **params: Any
    ) -> list[Any]:
        # A problem that has no kernel on any device is refused now, while the caller traces.
        self._choose(Setting("cuda", None), operands, implementation, params)
        results = self.result_types(*operands, **params)
        axes = self.batch_axes(*operands, **params)
        if self.keeps_sharding:
            axes = range(operands[0].ndim)
        return [sharding.result_aval(result, operands, axes) for result in results]

    def _differentiate(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
    ) -> tuple[Sequence[jax.Array], list[Any]]:
        tangents = [None if type(t) is ad.Zero or t.dtype == jax.float0 else t for t in tangents]
        if all(tangent is None for tangent in tangents):
            results: Sequence[jax.Array] = self(*primals, **params)
            derivatives: Sequence[jax.Array | None] = [None] * len(results)
        else:
            with wide.enabled_for(*(x.dtype for x in primals)):
                results, derivatives = self.jvp(primals, tangents, **params)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if derivative is None else derivative
            for result, derivative in zip(results, derivatives, strict=True)
        ]

    def _transpose(self, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        if self.transpose is None or all(type(c) is ad.Zero for c in cotangents):
            return [None] * len(operands)
        avals = [x.aval if ad.is_undefined_primal(x) else x for x in operands]
        with wide.enabled_for(*(x.dtype for x in avals)):
            cotangents = list(map(ad.instantiate_zeros, cotangents))
            results = self.transpose(cotangents, *operands, **params)
        return [
            None if result is None else sharding.shard_like(result, operand.aval)
            for result, operand in zip(results, operands, strict=True)
        ]

    def _lower(
        self,
        for_cuda: bool,
        ctx: Any,
        *operands: Any,
        implementation: Implementation,
        **params: Any,
    ) -> Any:
        module = ctx.module_context
        platform = "cuda" if for_cuda else next(p for p in module.platforms if p != "cuda")
        exporting = module.lowering_parameters.for_export
        setting = Setting(
            platform,
            team.present_device(),
            exporting,
            partitioned=sharding.is_partitioned(module.axis_context),
            calls_back=not exporting and not division.is_called_back(module.axis_context),
        )
        if cut := self.divide(setting, ctx.avals_in, implementation, **params):
            params["implementation"] = implementation
            if cut.summed and not self._is_left_to_cudnn(setting, ctx.avals_in, **params):
                params["dtype"] = team.sum_type(params["dtype"])  # Rounded once, after the sum.
            return self._lower_shards(cut, ctx, operands, **params)
        decision = self.decide(setting, ctx.avals_in, implementation, **params)
        if isinstance(decision, str | Detour):
            compute = self.reference if isinstance(decision, str) else decision.compute
            settings = _reference_settings([*ctx.avals_in, *ctx.avals_out])
            if wide.are_narrowed(*(x.dtype for x in (*ctx.avals_in, *ctx.avals_out))):
                ctx = wide.with_wide_sizes(ctx)
            if self.reference_takes_setting:
                params["setting"] = setting
        else:
            compute, settings = functools.partial(self.kernel, *decision), team.kernel_settings()
            ctx = compat.for_one_platform(ctx, platform)
        with settings:
            return sharding.lower_unsharded(functools.partial(compute, **params), ctx, operands)

    def _is_left_to_cudnn(
        self, setting: Setting, operands: Sequence[Any], implementation: str, **params: Any
    ) -> bool:
        """It is fast only in the operands' own type, so there each shard rounds, as in lax."""
        if implementation != "auto" or setting.platform != "cuda" or not setting.device:
            return False
        return self.calls_cudnn and bool(self.slower(setting.device, *operands, **params))

    def _lower_shards(self, cut: division.Division, ctx: Any, operands: Any, **params: Any) -> Any:
        """Each shard is this operation again, and so gets a plan for its own size."""
        params.update(dict.fromkeys(self.rule_params))
        on_shard = functools.partial(self._primitive.bind, **params)
        with _reference_settings([*ctx.avals_in, *ctx.avals_out]):
            if division.is_explicit(ctx.avals_in):
                return division.lower_explicit(on_shard, cut, ctx, operands)
            described = repr((jaxgpuops.__version__, self.name, params)).encode()
            identity = hashlib.sha256(described).hexdigest()
            return division.lower_auto(on_shard, identity, cut, ctx, operands)


def _lower_in_place(twin: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    """XLA would copy an argument that the caller keeps, so "auto" then takes the reference."""
    is_shard = division.is_called_back(ctx.module_context.axis_context)  # Its own whole program.
    if (
        params["implementation"] == "auto"
        and not is_shard
        and compat.is_kept_by_caller(operands[0])
    ):
        params["implementation"] = "reference"
    return mlir.lower_fun(functools.partial(twin.bind, **params))(ctx, *operands)


def _can_launch(arrays: Sequence[Any]) -> bool:
    return all(isinstance(size, int) and size for array in arrays for size in array.shape)


def _reference_settings(arrays: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """A kernel's, but with 64-bit types only where needed: they change an export's sizes."""
    huge = any(isinstance(x.size, int) and x.size >= 2**31 for x in arrays)
    narrowed = wide.are_narrowed(*(x.dtype for x in arrays))
    return team.kernel_settings(x64=huge or narrowed or jax.config.jax_enable_x64)


class OperationPrimitive(Primitive):
    multiple_results = True

    def __init__(self, operation: Operation):
        super().__init__(f"jaxgpuops_{operation.name}")
        self.operation = operation
