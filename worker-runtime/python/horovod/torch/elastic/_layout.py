"""The structure of a state: what training can change in it, and no `state_dict` carries.

That is which parameters are trained, in which groups, and which buffers exist. Checkpoints store a
layout as JSON, so its keys are part of their format.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypedDict

import torch
from horovod.torch._objects import own_gpu


class TensorLayout(TypedDict):
    shape: list[int]
    dtype: str
    on_cpu: bool
    trained: bool


class OptimizerLayout(TypedDict):
    kind: str
    # The paths of each group's parameters.
    groups: list[list[str]]


class Layout(TypedDict):
    """A path begins with the name that a value has in the state."""

    # Whether each is in training mode.
    modules: dict[str, bool]
    # A lazy one that has no shape yet is None.
    parameters: dict[str, TensorLayout | None]
    buffers: dict[str, TensorLayout | None]
    optimizers: dict[str, OptimizerLayout]


class Parts:
    """The modules, tensors and optimizers that a state's values consist of now, by path."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.optimizers = {
            name: each for name, each in values.items() if isinstance(each, torch.optim.Optimizer)
        }
        self.modules: dict[str, torch.nn.Module] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        for name, value in values.items():
            if isinstance(value, torch.nn.Parameter):
                self.parameters[name] = value
            elif isinstance(value, torch.nn.Module):
                for path, module in value.named_modules(prefix=name):
                    self._add_module(path, module)
        known = {*map(id, self.parameters.values())}
        # Those that only an optimizer has.
        loose = {id(each): each for each in self._optimized() if id(each) not in known}
        self.loose = {f"loose parameter {index}": each for index, each in enumerate(loose.values())}
        self.parameters |= self.loose

    def _add_module(self, path: str, module: torch.nn.Module) -> None:
        self.modules[path] = module
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.parameters[f"{path}.{name}"] = parameter
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                self.buffers[f"{path}.{name}"] = buffer

    def _optimized(self) -> Iterator[torch.Tensor]:
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                yield from group["params"]

    def gpu(self) -> torch.device:
        return own_gpu(self.parameters.values())

    def layout(self) -> Layout:
        paths = {id(each): path for path, each in self.parameters.items()}
        return Layout(
            modules={path: module.training for path, module in self.modules.items()},
            parameters={path: _layout_of(each) for path, each in self.parameters.items()},
            buffers={path: _layout_of(each) for path, each in self.buffers.items()},
            optimizers={
                name: OptimizerLayout(
                    kind=type(optimizer).__name__,
                    groups=[
                        [paths[id(each)] for each in group["params"]] for group in optimizer.param_groups
                    ],
                )
                for name, optimizer in self.optimizers.items()
            },
        )

    def obstacle_to(self, wanted: Layout) -> str | None:
        """Why `take` cannot work. Only the script knows how to make a layer, or what else a shape changes."""
        own = self.layout()
        kinds: list[tuple[str, Collection[str], Collection[str]]] = [
            ("module", wanted["modules"], own["modules"]),
            ("parameter", wanted["parameters"], own["parameters"]),
            ("optimizer", wanted["optimizers"], own["optimizers"]),
        ]
        for noun, theirs, mine in kinds:
            if lacking := next((path for path in theirs if path not in mine), None):
                return f'it lacks the {noun} "{lacking}". {_BUILD_FIRST}'
            if extra := next((path for path in mine if path not in theirs), None):
                return f'it has the {noun} "{extra}", which rank 0 lacks. {_BUILD_FIRST}'
        for path, layout in wanted["parameters"].items():
            if (held := own["parameters"][path]) and (layout is None or layout["shape"] != held["shape"]):
                shape = layout["shape"] if layout else "none"
                shapes = f"{held['shape']}, and {shape} on rank 0"
                return f'Mismatched tensor shapes of "{path}": {shapes}. {_BUILD_FIRST}'
        for name, optimizer in wanted["optimizers"].items():
            if (kind := own["optimizers"][name]["kind"]) != optimizer["kind"]:
                return f'its "{name}" is {kind}, and that of rank 0 is {optimizer["kind"]}. {_BUILD_FIRST}'
        return None

    def take(self, wanted: Layout) -> None:
        """Change the structure in place. Values that this makes or resizes are yet to be loaded."""
        for path, training in wanted["modules"].items():
            self.modules[path].training = training
        for path, layout in wanted["parameters"].items():
            if layout is not None:
                _fit_parameter(self.parameters[path], layout)
        for path in wanted["buffers"].keys() | self.buffers.keys():
            self._fit_buffer(path, wanted["buffers"])
        for name, optimizer in wanted["optimizers"].items():
            groups = [[self.parameters[path] for path in paths] for paths in optimizer["groups"]]
            _fit_groups(self.optimizers[name], groups)

    def _fit_buffer(self, path: str, wanted: Mapping[str, TensorLayout | None]) -> None:
        owner, _, name = path.rpartition(".")
        module, held = self.modules[owner], self.buffers.get(path)
        if path not in wanted:
            module._buffers[name] = None
        elif (layout := wanted[path]) is None:
            return
        elif held is None:
            vars(module).pop(name, None)
            device = "cpu" if layout["on_cpu"] else self.gpu()
            module.register_buffer(name, torch.empty(layout["shape"], dtype=_dtype(layout), device=device))
        elif isinstance(held, torch.nn.UninitializedBuffer):
            held.materialize(tuple(layout["shape"]), dtype=_dtype(layout))
        elif (list(held.shape), held.dtype) != (layout["shape"], _dtype(layout)):
            module._buffers[name] = held.new_empty(layout["shape"], dtype=_dtype(layout))


_BUILD_FIRST = "Build all layers and optimizers before the state, alike on every rank."


def _layout_of(tensor: torch.Tensor) -> TensorLayout | None:
    if isinstance(tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
        return None
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {
        "shape": list(tensor.shape),
        "dtype": dtype,
        "on_cpu": tensor.is_cpu,
        "trained": tensor.requires_grad,
    }


def _dtype(layout: TensorLayout) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, layout["dtype"])
    return dtype


def _fit_parameter(parameter: torch.Tensor, layout: TensorLayout) -> None:
    if isinstance(parameter, torch.nn.UninitializedParameter):
        parameter.materialize(tuple(layout["shape"]), dtype=_dtype(layout))
    elif (list(parameter.shape), parameter.dtype) != (layout["shape"], _dtype(layout)):
        parameter.grad = None
        parameter.data = parameter.new_empty(layout["shape"], dtype=_dtype(layout))
    if parameter.requires_grad != layout["trained"]:
        parameter.requires_grad_(layout["trained"])


def _fit_groups(optimizer: torch.optim.Optimizer, wanted: list[list[torch.Tensor]]) -> None:
    groups = optimizer.param_groups
    del groups[len(wanted) :]
    groups += [{**optimizer.defaults, "params": []} for _ in wanted[len(groups) :]]
    for group, parameters in zip(groups, wanted, strict=True):
        group["params"][:] = parameters
