"""Files of text encoders keep their checkpoints' names, some of which transformers has changed."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any

from packmul.models.sources import Source

# ComfyUI's CLIP files hold these beside the encoder, and a CLIPTextModel does without them.
_CLIP_HEAD = r"^(text_projection(\.weight)?|logit_scale)$"


def renamed(
    model: Any, sources: Mapping[str, Source], wanted: Collection[str]
) -> dict[str, Source]:
    """The sources as `from_pretrained` would name them, without those that it would pass over."""
    if all(name in wanted for name in sources):
        return dict(sources)
    loading = import_module("transformers.core_model_loading")
    changes = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    needless = list(model._keys_to_ignore_on_load_unexpected or ())
    if model.config.model_type == "clip_text_model":
        needless.append(_CLIP_HEAD)

    places = dict.fromkeys(wanted, True)
    result = {name: source for name, source in sources.items() if name in places}
    for name, source in sources.items():
        if name in places:
            continue
        new, _ = loading.rename_source_key(name, renamings, [], model.base_model_prefix, places)
        if new in places and new not in result:
            result[new] = source
        elif not any(re.search(pattern, name) for pattern in needless):
            result[name] = source
    return result
