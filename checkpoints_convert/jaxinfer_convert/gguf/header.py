"""The metadata and the list of tensors of a GGUF file, or of all its shards."""

import math
import struct
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import refuse_placeholder
from jaxinfer_convert.spec import Shape

MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
_AGAIN = "Download it again."


class Entry(NamedTuple):
    """A tensor as the file has it."""

    file: Path
    name: str
    shape: Shape  # in NumPy's order
    type: str
    offset: int  # in the file


class Header(NamedTuple):
    file: Path  # the first shard
    values: dict[str, Any]
    tensors: dict[str, Entry]
    is_remote: bool = False  # so that no tensor can be read


def joined(headers: Sequence[Header]) -> Header:
    """Of all the shards of a model, in order."""
    tensors: dict[str, Entry] = {}
    for index, header in enumerate(headers):
        number, count = header.values.get("split.no", 0), header.values.get("split.count") or 1
        if (number, count) != (index, len(headers)):
            raise CheckpointError(
                f"{header.file} has `split.no` {number} and `split.count` {count}, and is named "
                f"as shard {index + 1} of {len(headers)}. Keep all the shards in one folder, with "
                "names like NAME-00001-of-00003.gguf."
            )
        tensors |= header.tensors
    found = sum(len(header.tensors) for header in headers)
    if {header.values.get("split.tensors.count", found) for header in headers} != {len(tensors)}:
        raise CheckpointError(
            f"{headers[0].file} and its other shards are not of one model. Download them all again."
        )
    return headers[0]._replace(tensors=tensors, is_remote=any(h.is_remote for h in headers))


def read_remote_header(name: Path, size: int, read_start: Callable[[int], bytes]) -> Header:
    """From ever more of the first bytes, in a sparse file of the full size."""
    with tempfile.NamedTemporaryFile(prefix="jaxinfer-") as copy:
        for count in (1 << 16, 1 << 24, MAX_HEADER_BYTES):
            copy.seek(0)
            copy.write(read_start(min(count, size)))
            copy.flush()
            copy.truncate(size)
            try:
                header = read_header(Path(copy.name), count)
            except _NeedsMore:
                continue
            except CheckpointError as error:
                raise CheckpointError(str(error).replace(copy.name, str(name))) from None
            break
    tensors = {key: entry._replace(file=name) for key, entry in header.tensors.items()}
    return Header(name, header.values, tensors, is_remote=True)


def read_header(file: Path, known: int = MAX_HEADER_BYTES) -> Header:
    """Only the first `known` bytes are read."""
    _check_start(file)
    try:
        reader = _Reader(file, known)
    except EOFError:
        raise CheckpointError(f"{file} is cut off. {_AGAIN}") from None
    except (ArithmeticError, IndexError, KeyError, ValueError) as error:
        raise CheckpointError(f"{file} has a damaged header ({error!s:.200}). {_AGAIN}") from None
    values = {name: _value(field) for name, field in reader.fields.items()}
    return Header(file, values, reader.entries)


def _check_start(file: Path) -> None:
    refuse_placeholder(file)
    with file.open("rb") as stream:
        start = stream.read(24)
    if not b"GGUF".startswith(start[:4]):
        raise CheckpointError(
            f"{file} is a file, and is not GGUF. Give a GGUF file, or the folder that holds "
            "config.json and the safetensors."
        )
    if len(start) < 24:
        raise CheckpointError(f"{file} is cut off. {_AGAIN}")
    version, tensors, keys = struct.unpack("<4xIQQ", start)
    if version not in gguf.READER_SUPPORTED_VERSIONS:
        found = f"is of GGUF version {version}" if version & 0xFFFF else "is big-endian"
        raise CheckpointError(f"{file} {found}. Use a little-endian file of version 2 or 3.")
    if tensors > MAX_TENSORS or keys > MAX_KEYS:
        raise CheckpointError(
            f"{file} claims {tensors} tensors and {keys} keys, and the limits are {MAX_TENSORS} "
            f"and {MAX_KEYS}. {_AGAIN}"
        )


def _value(field: gguf.ReaderField) -> Any:
    """A float32 becomes the shortest decimal that rounds to it, as its config.json had it."""
    value = field.parts[-1]
    if field.types == [gguf.GGUFValueType.FLOAT32]:
        return float(str(value[0]))
    return value.tolist() if field.types == [gguf.GGUFValueType.ARRAY] else value.tolist()[0]


class _NeedsMore(Exception):
    pass


class _Reader(gguf.GGUFReader):
    """The package's reader trusts every length, and takes half a minute over a large vocabulary."""

    def __init__(self, file: Path, known: int) -> None:
        self._file, self._known = file, known
        super().__init__(file)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _require(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it would be longer than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if end > len(self.data):
            raise EOFError
        if end > self._known:
            raise _NeedsMore

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """A value, or a whole array, is one part."""
        kind, start, count = gguf.GGUFValueType(raw_type), orig_offs, 1
        types = [kind]
        if kind == gguf.GGUFValueType.ARRAY:
            raw_type, count = struct.unpack("<IQ", self._get(start, np.uint8, 12))
            kind, start = gguf.GGUFValueType(raw_type), start + 12
        if kind == gguf.GGUFValueType.STRING:
            values, end = self._strings(start, count)
        else:
            values = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + values.nbytes
        return end - orig_offs, [values], [0], types

    def _strings(self, end: int, count: int) -> tuple[np.ndarray, int]:
        self._require(end + 8 * count)
        data, strings = self.data.data, np.empty(count, object)
        for index in range(count):
            start = end + 8
            end = start + int.from_bytes(data[end:start], "little")
            self._require(end)
            strings[index] = str(data[start:end], "utf-8")
        return strings, end

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Each must follow the last, as llama.cpp demands. That shows up a damaged entry."""
        self.entries: dict[str, Entry] = {}
        file, end = self._file, int(start_offs)
        for field in fields:
            *_, dims, (number,), (offset,) = (part.tolist() for part in field.parts)
            if number not in gguf.GGML_QUANT_SIZES:
                raise CheckpointError(
                    f"{file}: {field.name} has the unknown type {number}. Use a file in a usual "
                    "quantization, such as Q4_K_M or Q8_0."
                )
            block, size = gguf.GGML_QUANT_SIZES[number]
            start = end + -end % int(self.alignment)
            is_shaped = 0 < len(dims) <= 4 and all(dims) and not dims[0] % block
            if not is_shaped or start != int(start_offs) + offset or field.name in self.entries:
                raise ValueError(f"the entry of {field.name} does not fit the others")
            kind = gguf.GGMLQuantizationType(number).name
            self.entries[field.name] = Entry(file, field.name, tuple(dims[::-1]), kind, start)
            end = start + math.prod(dims) // block * size
        if fields and end > len(self.data):
            raise CheckpointError(
                f"{file} is cut off: it has {len(self.data):,} of {end:,} bytes. {_AGAIN}"
            )
