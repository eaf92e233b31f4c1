"""Phrases a layer's pass for the kernels: on tensor cores, or else for the general ones."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.convolution.layer import Layer
from pallas_kernels import team
from pallas_kernels.activation import Activation
from pallas_kernels.convolution.general import direct, rolling
from pallas_kernels.convolution.general.plan import Plan as GeneralPlan
from pallas_kernels.convolution.general.plan import plan
from pallas_kernels.convolution.general.problem import describe
from pallas_kernels.convolution.general.tiling import RollingTiling
from pallas_kernels.convolution.slopes import Slopes
from pallas_kernels.convolution.tensor_core import forward, weight_gradient
from pallas_kernels.convolution.tensor_core import plan as tensor_core
from pallas_kernels.convolution.tensor_core.problem import Problem
from pallas_kernels.convolution.tensor_core.tiling import GradientTiling

Plan = GeneralPlan | tensor_core.Plan


@dataclasses.dataclass(frozen=True)
class Pass:
    role: str  # Of the result.
    layer: Layer
    arrays: Mapping[str, Any]  # "x", "w" and "y". The result is only a shape and a type.
    bias: Any = None
    activation: Activation | None = None  # For "x" and "y".
    slopes: Slopes | None = None  # For "w".

    def dense_problem(self) -> Problem | None:
        """If this is one product of matrices, in a precision that tensor cores may use."""
        layer, role = self.layer, self.role
        first, second = (array.dtype for name, array in self.arrays.items() if name != role)
        batch = layer.batch_shape("x", self.arrays["x"])
        shared = [layer.batch_shape("w", self.arrays["w"])]
        shared += [] if self.bias is None else [self.bias.shape[:-1]]
        if (
            layer.groups > 1
            or first != second
            or (first == np.float32 and lax.Precision.HIGHEST in layer.precision)
            or batch != layer.batch_shape("y", self.arrays["y"])
            or any(math.prod(shape) > 1 for shape in shared)
        ):
            return None
        if role == "x":
            layer = layer.reversed()
        sizes = math.prod(batch), layer.axes, layer.inputs, layer.outputs
        result_type = np.dtype(self.arrays[role].dtype)
        fused = bool(self.slopes), bool(self.activation)
        return Problem(role, *sizes, np.dtype(first), result_type, *fused)

    def plan(self, target: team.Target) -> Plan:
        problem = self.dense_problem() if target.has_tensor_cores else None
        plan = tensor_core.plan(problem, target.device) if problem else None
        return plan or self._general_plan(target.device)

    def run(self, plan: Plan, target: team.Target) -> list[jax.Array]:
        """A result for each of the activation's, or the gradient and what slopes add."""
        if isinstance(plan, tensor_core.Plan):
            results = self._run_dense(plan, target)
        else:
            results = self._run_general(plan, target)
        count = 1 if self.slopes else len(results)
        return [x.reshape(self.arrays[self.role].shape) for x in results[:count]] + results[count:]

    def _run_dense(self, plan: tensor_core.Plan, target: team.Target) -> list[jax.Array]:
        (x, w, y), tiling = (self.arrays[name] for name in "xwy"), plan.tiling
        if isinstance(tiling, GradientTiling):
            return weight_gradient.weight_gradient(tiling, target, x, y, self.slopes)
        if self.role == "x" and not tiling.problem.reverses_weights:
            w = self.layer.reversed_weights(w)
        data = y if self.role == "x" else x
        return forward.convolve(tiling, target, data, w, self.bias, self.activation)

    def _general_plan(self, device: team.Device) -> GeneralPlan:
        layer, x, w, y = self.layer, *(self.arrays[name] for name in "xwy")
        batch = layer.batch_shape("w", w)
        if self.role == "x":
            layer, x, y = layer.reversed(), y, x
        outputs, *rest = layer.core_shape("w")
        filter = jax.ShapeDtypeStruct((*batch, *rest, outputs), w.dtype)
        problem = describe(x, filter, y, self.bias, layer.axes, layer.groups)
        problem = dataclasses.replace(problem, has_slopes=bool(self.slopes))
        return plan(problem, self.role == "w", device)

    def _run_general(self, plan: GeneralPlan, target: team.Target) -> list[jax.Array]:
        """These kernels take the weights with their outputs innermost."""
        x, w, y = (self.arrays[name] for name in "xwy")
        batch, tiling = self.layer.batch_shape("w", w), plan.tiling
        if self.role == "w":
            if isinstance(tiling, RollingTiling):
                flat, *others = rolling.filter_gradient(tiling, target, x, y, self.slopes)
            else:
                operands = {"data": x, "filter": y}
                flat, *others = direct.convolve(tiling, target, operands, slopes=self.slopes)
            outputs, *rest = self.layer.core_shape("w")
            return [jnp.moveaxis(flat.reshape(*batch, *rest, outputs), -1, len(batch)), *others]
        if self.role == "x":
            x, w = y, self.layer.reversed_weights(w)
        operands = {"data": x, "filter": jnp.moveaxis(w, len(batch), -1)}
        if self.bias is not None:
            operands["bias"] = self.bias
        if isinstance(tiling, RollingTiling):
            return rolling.convolve(tiling, target, operands, self.activation)
        return direct.convolve(tiling, target, operands, self.activation)
