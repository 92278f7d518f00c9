"""A builder of ONNX graphs. Only this module imports the package of the extra `onnx`."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_DEFAULT_OPSET = 17
_DTYPE_BY_KIND = {"b": np.bool_, "i": np.int64, "f": np.float64, "U": object}


class Graph:
    """`graph.Add(x, 1.0)` adds that node, and returns the name of its output tensor.

    An input is such a name, or a constant. Keyword arguments are the node's attributes.
    """

    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        """No generated tensor name will be one of `reserved_names`."""
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._reserved_names = set(reserved_names)
        self._name_counter = count()
        self._opset = _DEFAULT_OPSET

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return partial(self._add_operator, operator)

    def require_opset(self, version: int) -> None:
        self._opset = max(self._opset, version)

    def add_input(self, name: str, dtype: type, column_count: int) -> str:
        self._inputs.append(_declare_tensor(name, dtype, (column_count,)))
        return name

    def add_assertion(self, tensor: str, has_failed: str, message: str) -> str:
        """Return the float64 `tensor`. If the scalar `has_failed` is true, the run stops.

        ONNX has no assertion, so the failure is a reshape of one element to two, in a node named
        `message`. An index that is out of range would not work: GPU runtimes clamp it, or return 0.
        """
        shape = self.Add(self.cast(has_failed, np.int64), [1])
        return self.Add(tensor, self.Reshape([0.0], shape, name=message))

    def sum_slices(self, add_term: Callable[..., str], initial: str, *tensors: str) -> str:
        """Return `initial` plus `add_term(graph, *slices)` for each index of the first axis.

        The `tensors` are float64. The runtime loops over them, and holds one term at a time.
        """
        body = Graph(self._reserved_names)
        body._name_counter = self._name_counter  # a subgraph's names must differ from its parent's
        total = self._create_name("total")
        slices = [self._create_name("slice") for _ in tensors]
        new_total = body.Add(total, add_term(body, *slices))
        declare = partial(helper.make_tensor_value_info, elem_type=TensorProto.DOUBLE, shape=None)
        inputs = list(map(declare, [total, *slices]))
        subgraph = helper.make_graph(
            body._nodes, "sum_slices", inputs, [declare(new_total)], body._constants
        )
        return self.Scan(initial, *tensors, body=subgraph, num_scan_inputs=len(tensors))

    def cast(self, tensor: Any, dtype: type = np.float64) -> str:
        return self.Cast(tensor, to=_get_element_type(dtype))

    def sum(self, tensor: Any, axis: int, keepdims: bool = False) -> str:
        return self.ReduceSum(tensor, [axis], keepdims=int(keepdims))

    def split_columns(self, tensor: str, column_counts: np.ndarray) -> list[str]:
        """Return consecutive parts of `tensor`, with these `column_counts`."""
        parts = [self._create_name("part") for _ in column_counts]
        self._add_node("Split", [tensor, column_counts.astype(np.int64)], parts, axis=1)
        return parts

    def build_model(
        self, output_types: dict[str, tuple[str, tuple[int, ...]]], output_tensors: dict[str, str]
    ) -> Any:
        """Return the ONNX model whose outputs are `output_tensors`.

        `output_types` has each output's NumPy dtype kind, and its shape without the axis of rows.
        An output whose name is an input's gets the prefix "output_".
        """
        input_names = {declaration.name for declaration in self._inputs}
        outputs = []
        for name, (kind, shape) in output_types.items():
            unique_name = name
            while unique_name in input_names:
                unique_name = f"output_{unique_name}"
            self._add_node("Identity", [output_tensors[name]], [unique_name])
            outputs.append(_declare_tensor(unique_name, _DTYPE_BY_KIND[kind], shape))
        graph = helper.make_graph(self._nodes, "gpusmo", self._inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", self._opset)]
        return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="gpusmo")

    def _create_name(self, prefix: str) -> str:
        while (name := f"{prefix}_{next(self._name_counter)}") in self._reserved_names:
            pass
        return name

    def _add_node(
        self, operator: str, inputs: Iterable, outputs: list[str], **attributes: Any
    ) -> None:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))

    def _add_operator(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        output = self._create_name(operator.lower())
        self._add_node(operator, inputs, [output], **attributes)
        return output

    def _add_constant(self, value: Any) -> str:
        name = self._create_name("constant")
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _get_element_type(dtype: type) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declare_tensor(name: str, dtype: type, row_shape: tuple[int, ...]) -> Any:
    return helper.make_tensor_value_info(name, _get_element_type(dtype), [None, *row_shape])
