"""Values that a state restores in place, since a copy would not be the object that the script uses.

They are generators, loaders, parameters, variables, whatever has a `state_dict`, and a list, tuple or
dict of such objects.
"""

from typing import Any

from horovod.common import _loaders
from horovod.common._frameworks import is_instance
from horovod.common._generators import Generator, generator_of


def _has_state_dict(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_variable(value: object) -> bool:
    return is_instance(value, "tensorflow", "Variable") or is_instance(value, "keras", "Variable")


def _is_parameter(value: object) -> bool:
    return is_instance(value, "torch.nn", "Parameter")


def _is_object(value: object) -> bool:
    return bool(generator_of(value) or _has_state_dict(value) or _is_parameter(value) or _is_variable(value))


def _is_container(value: object) -> bool:
    return isinstance(value, list | tuple | dict) and not _has_state_dict(value)


def members(value: Any) -> dict[Any, Any]:
    """The items of a container by their keys, or else the value itself by the key None."""
    if not _is_container(value):
        return {None: value}
    return dict(value if isinstance(value, dict) else enumerate(value))


def member_state(state: Any, key: Any) -> Any:
    """The part of what `state_of` has returned that belongs to one of the `members`."""
    return state if key is None else state[key]


def is_in_place(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return bool(value) and all(map(_is_object, items)) if _is_container(value) else _is_object(value)


def generators_in(name: str, value: Any) -> dict[str, Generator]:
    """The value's generators, or those of its loaders, by names that begin with `name`."""
    found = {}
    for key, member in members(value).items():
        if generator := generator_of(member):
            found[f"{name}.{key}"] = generator
        elif _loaders.is_loader(member):
            found |= {f"{name}.{key}.{part}": each for part, each in _loaders.generators(member).items()}
    return found


def state_of(value: Any) -> Any:
    """Plain data, which may share memory with `value`."""
    if _is_container(value):
        states = {key: state_of(each) for key, each in members(value).items()}
        return states if isinstance(value, dict) else [*states.values()]
    if generator := generator_of(value):
        return generator.read()
    if _loaders.is_loader(value):
        return _loaders.position(value)
    if _is_parameter(value):
        return value.detach()
    if _is_variable(value):
        return value.numpy()
    return value.state_dict() if _has_state_dict(value) else value


def load_into(name: str, value: Any, state: Any) -> None:
    """`state` is from `state_of`, or is such an object itself, as a checkpoint may hold."""
    if _is_object(state):
        state = state_of(state)
    if _is_container(value):
        if not _is_container(state) or members(state).keys() != members(value).keys():
            raise ValueError(f'"{name}" has other members than its saved state. Give it the same everywhere.')
        for key, member in members(value).items():
            load_into(name, member, state[key])
    elif generator := generator_of(value):
        generator.write(state)
    elif _loaders.is_loader(value):
        _loaders.seek(value, state)
    elif _is_parameter(value):
        value.detach().copy_(state)
    elif _is_variable(value):
        value.assign(state)
    elif _has_state_dict(value):
        value.load_state_dict(state)
    else:
        raise TypeError(f'"{name}" is restored in place, so it cannot become a {type(value).__name__}.')
