"""A step's inputs as one array, because each transfer to the device has a cost of its own."""

import math
from typing import Any, get_type_hints

import numpy as np

from jaxinfer.scheduling.plan import StepInputs

_AXES = [hint.__metadata__ for hint in get_type_hints(StepInputs, include_extras=True).values()]


class InputPacker:
    """For one bucket. It takes the size of each axis that StepInputs names, and pads with zeros."""

    def __init__(self, **sizes: int) -> None:
        self.size = 0
        self._fields = []
        for axes in _AXES:
            shape = tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)
            self._fields.append((slice(self.size, self.size + math.prod(shape)), shape))
            self.size += math.prod(shape)

    def pack(self, inputs: StepInputs) -> np.ndarray:
        packed = np.zeros(self.size, np.int32)
        for view, values in zip(self.unpack(packed), inputs, strict=True):
            view[..., : values.shape[-1]] = values
        return packed

    def unpack(self, packed: Any) -> StepInputs:
        """Of a NumPy or a JAX array."""
        return StepInputs._make(packed[part].reshape(shape) for part, shape in self._fields)
