"""The random generators of TensorFlow and Keras that a state keeps for each rank."""

import sys
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from horovod.common._generators import (
    Generator,
    KerasSeedGenerator,
    TensorFlowGenerator,
    generator_of,
    global_generators,
    rewinding,
)
from tensorflow.python.ops import stateful_random_ops


class _GlobalGenerator(Generator):
    """TensorFlow makes it when it is first asked for, and a worker that joins may not have asked yet."""

    def _made(self) -> Generator:
        if stateful_random_ops.global_generator is None:
            tf.random.set_global_generator(tf.random.Generator.from_seed(0))
        return TensorFlowGenerator(stateful_random_ops.global_generator)

    def read(self) -> bytes | None:
        return None if stateful_random_ops.global_generator is None else self._made().read()

    def write(self, state: bytes) -> None:
        self._made().write(state)

    def seed(self, seed: int) -> None:
        self._made().seed(seed)


def _of_keras() -> dict[str, Generator]:
    """Keras 3 has one for the calls that are given no seed. It is made now, so that a rollback finds it."""
    if (module := sys.modules.get("keras.src.random.seed_generator")) is None:
        return {}
    if (source := module.global_state.get_global_attribute("global_seed_generator")) is None:
        with rewinding([global_generators()["python"]]):
            source = module.global_seed_generator()
    return {"keras": KerasSeedGenerator(source)}


def _of_layer(layer: Any) -> list[Any]:
    # tf-keras has one in a random layer only after `enable_tf_random_generator`.
    inner = getattr(vars(layer).get("_random_generator"), "_generator", None)
    own = [each for each in (inner, *vars(layer).values()) if isinstance(each, tf.random.Generator)]
    return [*vars(layer).get("_seed_generators", ()), *own]


def generators(models: Mapping[str, Any]) -> dict[str, Generator]:
    """The global ones, and those in the layers of the `models`."""
    found = {"tensorflow": _GlobalGenerator(), **_of_keras()}
    for name, model in models.items():
        for position, layer in enumerate(model._flatten_layers()):
            for index, source in enumerate(_of_layer(layer)):
                if generator := generator_of(source):
                    found[f"{name}.{position}.{index}"] = generator
    return found
