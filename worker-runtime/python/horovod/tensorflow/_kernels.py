"""Registers the native ops, and runs them or adds them to a graph."""

import re
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import tensorflow as tf
from horovod._roundel import DATA_TYPES, ReduceSpec, register_tensorflow_ops
from horovod.common._reduce_ops import reduce_spec

# The modules on which the wrappers that TensorFlow generates for custom ops are built.
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_library
from tensorflow.python.ops import control_flow_util

F = TypeVar("F", bound=Callable[..., Any])

# Without asynchronous kernels, collectives must run in the program's order or the ranks would deadlock.
is_asynchronous = register_tensorflow_ops(
    [str(path) for path in Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*")]
)

ATTRIBUTES = ("process_set", "argument", "prescale_bits", "postscale_bits")
_BY_NODE, BY_NODE_WITHOUT_SCOPE = 1, 2


class OpKey(NamedTuple):
    """What matches a call with those of the other ranks."""

    name: str | None
    process_set_id: int = 0
    ignore_name_scope: bool = False


def no_autograph(function: F) -> F:
    """Keeps AutoGraph out, since nothing here branches on a tensor in Python."""
    return cast("F", tf.autograph.experimental.do_not_convert(function))


def is_compiling() -> bool:
    """Whether what is being traced is for XLA."""
    return not tf.executing_eagerly() and bool(
        control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
    )


def attributes_of(spec: ReduceSpec) -> dict[str, int]:
    """A float attribute has only 32 bits, so each scale is kept as the bits of an integer."""
    prescale, postscale = struct.unpack("2q", struct.pack("2d", spec.prescale, spec.postscale))
    return {"argument": int(spec.op), "prescale_bits": prescale, "postscale_bits": postscale}


def spec_of(node: Any) -> ReduceSpec:
    """The reverse of `attributes_of`."""
    bits = struct.pack("2q", node.get_attr("prescale_bits"), node.get_attr("postscale_bits"))
    return reduce_spec(node.get_attr("argument"), *struct.unpack("2d", bits))


def as_tensor(value: Any, key: OpKey) -> Any:
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype.base_dtype.name not in DATA_TYPES:
        which = key.name or getattr(value, "name", None) or "a tensor"
        raise TypeError(
            f"The type {tensor.dtype.name} of {which} is not supported. Use one of {[*DATA_TYPES]}."
        )
    return tensor


def _default_name(verb: str, inputs: Sequence[Any]) -> str:
    source = re.sub(r"\W", "_", inputs[0].name, flags=re.ASCII) if inputs else ""
    # A captured constant is named by a counter that differs between ranks.
    return f"Horovod{verb}" + (f"_{source}" if source and not source[0].isdigit() else "")


def _join_dependencies(verb: str, graph: Any) -> list[Any]:
    """The nodes that must run first, so that a join does not overtake collectives and give them zeros."""
    if not graph.building_function:
        return []
    if verb == "Join":
        return [node for node in graph.get_operations() if node.op_def.is_stateful]
    return getattr(graph, "_horovod_joins", [])


def _add_node(verb: str, key: OpKey, first: Sequence[Any], arguments: dict[str, Any]) -> list[Any]:
    if is_compiling():
        raise ValueError(
            f"XLA cannot compile Horovod's {verb.lower()}. Compile the forward and backward passes in a "
            "function of their own, and call Horovod from one without jit_compile=True."
        )
    graph = tf.compat.v1.get_default_graph()
    name = re.sub(r"[^\w./-]|^[_/-]|/$", ".", key.name or "", flags=re.ASCII)
    arguments["naming"] = BY_NODE_WITHOUT_SCOPE if key.ignore_name_scope else _BY_NODE
    # The iterations of a v1 loop overlap, so each needs a name of its own.
    loop = control_flow_util.GetContainingWhileContext(graph._get_control_flow_context())
    arguments["per_iteration"] = int(loop is not None)
    with (
        graph.colocate_with(None, ignore_existing=True),
        tf.device("/device:CPU:0"),
        tf.control_dependencies(_join_dependencies(verb, graph)),
    ):
        _, _, node, outputs = op_def_library._apply_op_helper(
            f"Roundel{verb}", name=name or _default_name(verb, first), **arguments
        )
    order = getattr(graph, "experimental_acd_manager", None)
    if verb == "Join":
        graph._horovod_joins = [node]
    elif order is not None and is_asynchronous:
        order.run_independently(node)
    if execute.must_record_gradient():
        names = (*ATTRIBUTES, "naming")
        attributes = tuple(each for attribute in names for each in (attribute, node.get_attr(attribute)))
        execute.record_gradient(node.type, node.inputs, attributes, outputs[:])
    return list(outputs)


def _run_now(verb: str, inputs: list[Any], count: int, attributes: dict[str, Any]) -> list[Any]:
    flat = tuple(each for pair in attributes.items() for each in pair)
    outputs = execute.execute(f"Roundel{verb}".encode(), count, inputs, flat, context.context())
    if execute.must_record_gradient():
        execute.record_gradient(f"Roundel{verb}", inputs, flat, outputs)
    return list(outputs)


def run(verb: str, tensors: Sequence[Any], key: OpKey, splits: Any = None, **given: int) -> list[Any]:
    """Returns the op's outputs. Only an alltoall has `splits`."""
    attributes: dict[str, Any] = dict.fromkeys(ATTRIBUTES, 0) | given | {"process_set": key.process_set_id}
    is_eager = tf.executing_eagerly()
    if not tensors:
        return _run_now(verb, [], 1, attributes) if is_eager else _add_node(verb, key, [], attributes)
    # An eager call's name is an input. As an attribute, each new one would leave a kernel in the cache.
    text = tf.constant(list((key.name or "").encode()) if is_eager else [], tf.uint8)
    if is_eager:
        types = [tensor.dtype.as_datatype_enum for tensor in tensors]
        if splits is None:
            return _run_now(verb, [*tensors, text], len(tensors), attributes | {"T": types})
        return _run_now(verb, [*tensors, splits, text], 2, attributes | {"T": types[0]})
    inputs = {"tensors": list(tensors)} if splits is None else {"tensor": tensors[0], "splits": splits}
    return _add_node(verb, key, tensors, attributes | inputs | {"label": text})
