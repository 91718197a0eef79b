"""GGUF files written field by field, so that any of them can lie."""

import struct

_CODES = {bool: (7, "?"), float: (6, "f")}
_BLOCKS = {0: (1, 4), 1: (1, 2), 8: (32, 34), 12: (256, 144), 30: (1, 2)}
TYPE_NAMES = {0: "F32", 1: "F16", 8: "Q8_0", 12: "Q4_K", 30: "BF16"}


def tensor_bytes(shape, kind):
    weights, size = _BLOCKS[kind]
    for length in shape:
        size *= length
    return size // weights


def header_fields(metadata, tensors):
    """(what it is, its bytes) for each field, and the file's size. `tensors` has a shape and a type for each name."""
    fields = [("magic", b"GGUF"), _number("version", "I", 3)]
    fields += [_number("count", "Q", len(tensors)), _number("count", "Q", len(metadata))]
    for key, value in metadata.items():
        fields += [*_value(key), _number("type", "I", _code(value)[0]), *_value(value)]
    offset = 0
    for name, (shape, kind) in tensors.items():
        fields += [*_value(name), _number("count", "I", len(shape))]
        fields += [_number("dimension", "Q", length) for length in shape[::-1]]
        offset += -offset % 32
        fields += [_number("type", "I", kind), _number("offset", "Q", offset)]
        offset += tensor_bytes(shape, kind)
    length = sum(len(data) for _, data in fields)
    return fields, length + (-length % 32 + offset if tensors else 0)


def gguf_bytes(metadata, tensors):
    return joined(*header_fields(metadata, tensors))


def joined(fields, size=0):
    return b"".join(data for _, data in fields).ljust(size, b"\0")


def _number(what, form, number):
    return what, struct.pack(f"<{form}", number)


def _code(value):
    if type(value) is int:
        return (11, "q") if value < 0 else (4, "I") if value < 2**32 else (10, "Q")
    return _CODES.get(type(value)) or (8 if isinstance(value, str) else 9, "")


def _value(value):
    if isinstance(value, str):
        return [_number("length", "Q", len(value.encode())), ("text", value.encode())]
    if isinstance(value, list):
        head = [_number("type", "I", _code(value[0])[0]), _number("count", "Q", len(value))]
        return head + [field for item in value for field in _value(item)]
    return [_number("value", _code(value)[1], value)]
