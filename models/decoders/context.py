"""Feeds tokens to a decoder as onnxruntime-genai does, with each cache bound as both past and present."""

import time
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

Array = NDArray[Any]

AMD = 0x1002
DTYPES = {"tensor(float16)": np.float16, "tensor(float)": np.float32}


def empty_states(session: ort.InferenceSession, batch: int, capacity: int = 0) -> dict[str, Array]:
    """Zeros for each cache and recurrent state."""
    sizes = {"batch_size": batch, "past_sequence_length": capacity}
    return {
        value.name: np.zeros([sizes.get(size, size) for size in value.shape], DTYPES[value.type])
        for value in session.get_inputs()
        if value.name.startswith("past")
    }


class Context:
    """The tokens so far. The mask has the cache's length if `padded`, and otherwise grows with them.

    A cache starts as zeros if `cleared`, and is otherwise left as it was allocated.
    """

    def __init__(
        self, session: ort.InferenceSession, capacity: int, batch: int = 1, padded: bool = True, cleared: bool = False
    ) -> None:
        self.session, self.capacity, self.padded = session, capacity, padded
        # Lowering it rewinds a model that has no recurrent state.
        self.length = 0
        # Of the last `Run` alone, which includes any copy of the logits to the host.
        self.seconds = 0.0
        self._logits = session.get_outputs()[0]
        self._binding = session.io_binding()
        self._states = []
        for name, zeros in empty_states(session, batch, capacity).items():
            if name.endswith((".key", ".value")) and not cleared:
                state = ort.OrtValue.ortvalue_from_shape_and_type(zeros.shape, zeros.dtype.type, "gpu", 0, AMD)
            else:
                state = ort.OrtValue.ortvalue_from_numpy(zeros, "gpu", 0, AMD)
            self._binding.bind_ortvalue_input(name, state)
            self._binding.bind_ortvalue_output("present." + name.partition(".")[2], state)
            self._states.append(state)

    def feed(self, tokens: Array, on_device: bool = False) -> Array:
        """Appends `tokens`, `[batch, count]`, and returns their logits; or none, if they stay `on_device`."""
        (batch, count), (_, positions, vocabulary) = tokens.shape, self._logits.shape
        total = self.length + count
        mask = np.zeros((batch, max(total, self.capacity) if self.padded else total), np.int64)
        mask[:, :total] = 1
        logits = np.empty((batch, 1 if positions == 1 else count, vocabulary), DTYPES[self._logits.type])
        self._binding.bind_cpu_input("input_ids", np.ascontiguousarray(tokens, np.int64))
        self._binding.bind_cpu_input("attention_mask", mask)
        if on_device:
            held = ort.OrtValue.ortvalue_from_shape_and_type(logits.shape, logits.dtype.type, "gpu", 0, AMD)
        else:
            held = ort.OrtValue.ortvalue_from_numpy(logits)
        self._binding.bind_ortvalue_output("logits", held)
        start = time.perf_counter()
        self.session.run_with_iobinding(self._binding)
        self.seconds, self.length = time.perf_counter() - start, total
        return logits[:0] if on_device else logits
