"""`packmul inspect`: a model file's metadata, tensors, formats and bits a weight."""

from __future__ import annotations

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packmul._base.text import printable_name, size_text, table_lines
from packmul.checkpoints import GGUFHeader, Part, TensorInfo, type_name
from packmul.checkpoints.shards import shards_of
from packmul.checkpoints.source import is_safetensors, locate
from packmul.cli.options import add_command

if TYPE_CHECKING:
    from packmul.checkpoints.published.header import PublishedHeader

    AnyHeader = GGUFHeader | PublishedHeader

_JSON_VERSION = 1
_SHOWN_ITEMS = 6
_SHOWN_CHARACTERS = 80
_WIDEST_COLUMN = 48


def add_parser(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "inspect",
        _run,
        "show a GGUF or safetensors file's metadata, tensors and formats",
        "Checks a file's header, and shows its metadata, tensors, formats and bits a weight. "
        "Shapes are in PyTorch's order. No tensor is read.",
        "model-Q4_K_M.gguf",
        "model-00001-of-00003.gguf --summary",
        """model.gguf --json | jq -r '.metadata["tokenizer.chat_template"]'""",
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a GGUF or safetensors file, any part of a split one, a folder, or a Hub repository "
        "to download from",
    )
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="a file in that folder or repository"
    )
    detail = parser.add_mutually_exclusive_group()
    detail.add_argument("--summary", action="store_true", help="show only the files and formats")
    detail.add_argument("--full", action="store_true", help="do not shorten strings and arrays")
    parser.add_argument("--json", action="store_true", help="write JSON, with nothing shortened")


def _read(path: Path) -> AnyHeader:
    if not is_safetensors(path):
        return GGUFHeader.read(path)
    from packmul.checkpoints.published.header import PublishedHeader  # a GGUF needs no numpy

    return PublishedHeader(shards_of(path))


def _run(arguments: argparse.Namespace) -> None:
    header = _read(locate(arguments.file, arguments.name))
    if arguments.json:
        print(json.dumps(_document(header, arguments.summary), allow_nan=False))
    else:
        for line in _lines(header, arguments.summary, arguments.full):
            print(line)


def _totals(tensors: Sequence[TensorInfo]) -> dict[str, Any]:
    weights, size = sum(it.numel for it in tensors), sum(it.nbytes for it in tensors)
    return {
        "tensors": len(tensors),
        "weights": weights,
        "bytes": size,
        "bits_per_weight": 8 * size / weights if weights else None,
    }


def _summary(header: AnyHeader) -> dict[str, Any]:
    """The totals of each format, the largest share first, and of all. A tie counts once."""
    untied = [it for it in header.tensors.values() if it.tied_to is None]
    groups = defaultdict(list)
    for tensor in untied:
        groups[tensor.format].append(tensor)
    totals = {format: _totals(group) for format, group in groups.items()}
    formats = dict(sorted(totals.items(), key=lambda item: -item[1]["bytes"]))
    return {"formats": formats, "total": _totals(untied)}


def _document(header: AnyHeader, is_summary: bool) -> dict[str, Any]:
    document = {
        "version": _JSON_VERSION,
        "files": [
            {
                "path": str(part.path),
                "bytes": part.nbytes,
                "gguf_version": part.version,
                "byte_order": part.byte_order,
                "alignment": part.alignment,
            }
            for part in header.parts
        ],
        **_summary(header),
    }
    if not isinstance(header, GGUFHeader) and header.scheme:
        document["scheme"] = {
            "name": header.scheme,
            "weights": len(header.layers),
            "set_aside": header.set_aside,
        }
    if is_summary:
        return document
    return document | {
        "metadata": {key: _for_json(value) for key, value in header.metadata.items()},
        "metadata_types": {
            key: _type_name(header, value) for key, value in header.metadata.items()
        },
        "tensors": [
            {
                "name": it.name,
                "format": it.format,
                "shape": it.shape,
                "stored_shape": it.stored_shape,
                "bytes": it.nbytes,
                "bits_per_weight": _totals([it])["bits_per_weight"],
            }
            | ({} if it.tied_to is None else {"tied_to": it.tied_to})
            for it in header.tensors.values()
        ],
    }


def _for_json(value: Any) -> Any:
    """JSON has no numbers for NaN and the infinities, so they become strings."""
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _lines(header: AnyHeader, is_summary: bool, is_full: bool) -> Iterator[str]:
    for part in header.parts:
        yield f"{printable_name(str(part.path))}: {size_text(part.nbytes)}, {_kind(part)}"
    if not isinstance(header, GGUFHeader) and header.scheme:
        aside = f", tensors set aside: {len(header.set_aside):,}" if header.set_aside else ""
        yield f"Scheme: {header.scheme}, quantized weights: {len(header.layers):,}{aside}"
    if header.metadata and not is_summary:
        keys = [
            (printable_name(key), _type_name(header, value), _value_text(value, is_full))
            for key, value in header.metadata.items()
        ]
        yield from _table(("Key", "Type", "Value"), "<<<", keys)
    if not header.tensors:
        yield "\nNo tensors."
        return
    if not is_summary:
        rows = map(_tensor_row, header.tensors.values())
        yield from _table(("Tensor", "Format", "Size", "Shape"), "<<><", rows)
    summary = _summary(header)
    totals = summary["formats"] | {"all": summary["total"]}
    heading = ("Format", "Tensors", "Weights", "Size", "Bits a weight")
    yield from _table(heading, "<>>>>", (_totals_row(*item) for item in totals.items()))


def _kind(part: Part) -> str:
    if part.version is None:
        return "safetensors"
    return f"GGUF version {part.version}, {part.byte_order}-endian, alignment {part.alignment}"


def _type_name(header: AnyHeader, value: Any) -> str:
    if isinstance(header, GGUFHeader):
        return type_name(value)
    return "string" if isinstance(value, str) else "json"


def _tensor_row(tensor: TensorInfo) -> tuple[str, ...]:
    shape = str(list(tensor.shape))
    if tensor.stored_shape != tensor.shape:
        shape += f", stored as {list(tensor.stored_shape)}"
    if tensor.tied_to is not None:
        shape += f", tied to {printable_name(tensor.tied_to)}"
    return printable_name(tensor.name), tensor.format, size_text(tensor.nbytes), shape


def _totals_row(name: str, totals: dict[str, Any]) -> tuple[str, ...]:
    bits = totals["bits_per_weight"]
    counts = f"{totals['tensors']:,}", f"{totals['weights']:,}"
    return name, *counts, size_text(totals["bytes"]), "-" if bits is None else f"{bits:.2f}"


def _value_text(value: Any, is_full: bool, items: int = _SHOWN_ITEMS) -> str:
    if isinstance(value, list):
        shown = value if is_full else value[:items]
        texts = [_value_text(item, is_full, max(1, items // 2)) for item in shown]
        if len(shown) < len(value):
            return f"[{', '.join(texts)}, ...] ({len(value):,} items)"
        return f"[{', '.join(texts)}]"
    if isinstance(value, str):
        start = value if is_full else value[:_SHOWN_CHARACTERS]
        text = printable_name(start.replace("\\", "\\\\").replace('"', '\\"'))
        return f'"{text}"' if start == value else f'"{text}..." ({len(value):,} characters)'
    if isinstance(value, dict):
        return _value_text(json.dumps(value), is_full)
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.7g}" if type(value) is float else str(value)


def _table(heading: Sequence[str], aligns: str, rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield ""
    yield from table_lines([heading, *rows], aligns, _WIDEST_COLUMN)
