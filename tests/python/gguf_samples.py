"""GGUF files made byte by byte, for what no writer would write."""

import struct

F32, Q4_0, Q4_K = 0, 2, 12
U8, U16, U32, I32, STRING, ARRAY = 0, 2, 4, 5, 8, 9


def text(value):
    value = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(value)) + value


def key(name, type_id, value):
    return text(name) + struct.pack("<I", type_id) + value


def array(type_id, count, elements=b""):
    return struct.pack("<IQ", type_id, count) + elements


def tensor(name, shape, type_id=F32, offset=0):
    sizes = struct.pack(f"<I{len(shape)}Q", len(shape), *reversed(shape))
    return text(name) + sizes + struct.pack("<IQ", type_id, offset)


def file(keys=(), tensors=(), data=b"", *, version=3, alignment=32, counts=None):
    header = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    header += b"".join((*keys, *tensors))
    return header + bytes(-len(header) % alignment if data else 0) + data
