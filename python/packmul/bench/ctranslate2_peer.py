"""Whisper in CTranslate2, with int8 weights and activations."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packmul._base.imports import import_optional
from packmul.bench.peer_models import kept


class Whisper:
    """Generates exactly `steps` tokens greedily, after each row of `prompts`."""

    def __init__(self, model: Any, prompts: Tensor, steps: int, folder: Path) -> None:
        self._api = api = import_optional("ctranslate2", "timing CTranslate2")

        def convert(path: Path) -> None:
            converter = api.converters.TransformersConverter(model.name_or_path)
            converter.convert(str(path), quantization="int8", force=True)

        name = f"{type(model).__name__}-ctranslate2-{api.__version__}"
        path = kept(folder, name, model.state_dict().values(), convert)
        self._model = api.models.Whisper(
            str(path), device="cpu", compute_type="int8", intra_threads=torch.get_num_threads()
        )
        self._prompts = prompts.tolist()
        self._options = {
            "beam_size": 1,
            # It generates up to half of this, and no more than the prompt leaves.
            "max_length": steps + max(steps, prompts.shape[1] - 1),
            "suppress_tokens": [-1, model.generation_config.eos_token_id],  # -1: the model's own
        }

    def tokens(self, features: Tensor) -> Tensor:
        return torch.tensor([it.sequences_ids[0] for it in self._generate(features)])

    def tokens_and_logits(self, features: Tensor) -> tuple[Tensor, Tensor]:
        results = self._generate(features, return_logits_vocab=True)
        logits = np.array([[np.array(step) for step in it.logits[0]] for it in results])
        return torch.tensor([it.sequences_ids[0] for it in results]), torch.from_numpy(logits)

    def _generate(self, features: Tensor, **options: Any) -> Any:
        view = self._api.StorageView.from_array(features.contiguous().numpy())
        return self._model.generate(view, self._prompts, **self._options, **options)
