"""The calls that users make of encoders, image models and Whisper, as contenders."""

import contextlib
import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul.bench import ctranslate2_peer, openvino_peer
from packmul.bench.openvino_peer import Engine, Inputs
from packmul.bench.timing import (
    Contender,
    WrongResultError,
    apart_from_other_threads,
    without_speculation,
)

#: Converts the model for a peer, or finds it in the folder, and gives that peer's ways.
Peer = Callable[[Path], list[Contender]]


@dataclasses.dataclass
class Forward:
    """One call of a float32 model, judged by its first output."""

    case: str
    model: Any
    inputs: Any
    calibration: Sequence[Inputs] = ()

    def models(self, format: str) -> dict[str, Any]:
        """By contender's name."""
        packed = copy.deepcopy(self.model)
        packmul.quantize_model(packed, format, progress=False)
        halved = copy.deepcopy(self.model).bfloat16()
        return {"packmul": packed, "torch-float32": self.model, "torch-bf16": halved}

    def call(self, model: Any) -> Callable[[], Tensor]:
        inputs = {
            name: x.to(model.dtype) if x.is_floating_point() else x
            for name, x in self.inputs.items()
        }
        return torch.inference_mode()(lambda: model(**inputs)[0])

    @cached_property
    def reference(self) -> Tensor:
        return self.call(self.model)()

    def contender(self, name: str, model: Any) -> Contender:
        return Contender(name, self.call(model), self.reference, math.inf)

    def peers(self) -> dict[str, Peer]:
        return {
            "OpenVINO": partial(self._in_openvino, is_int8=False),
            "OpenVINO int8": partial(self._in_openvino, is_int8=True),
        }

    def _in_openvino(self, folder: Path, is_int8: bool) -> list[Contender]:
        engines = openvino_peer.engines(self._network(), self.calibration, folder, is_int8)
        return [
            Contender(name, self._call_with(it), self.reference, math.inf, openvino_peer.alone)
            for name, it in engines.items()
        ]

    def _network(self) -> Any:
        """The part that OpenVINO runs."""
        return self.model

    def _call_with(self, engine: Engine) -> Callable[[], Tensor]:
        return partial(engine, self.inputs)


@dataclasses.dataclass
class Sentences(Forward):
    """`SentenceTransformer.encode` on a list of texts, judged by the embeddings."""

    batch: int = 32

    def call(self, model: Any) -> Callable[[], Tensor]:
        options = {"batch_size": self.batch, "convert_to_tensor": True, "show_progress_bar": False}
        return partial(model.encode, self.inputs, **options)

    def _network(self) -> Any:
        return self.model[0].auto_model

    def _call_with(self, engine: Engine) -> Callable[[], Tensor]:
        """The sorting, the tokenizer and the pooling remain those of sentence-transformers."""
        from transformers.modeling_outputs import BaseModelOutput

        def forward(**inputs: Any) -> Any:
            hidden: Any = engine(inputs)
            return BaseModelOutput(hidden)

        shared = {id(it): it for it in self.model.parameters()}
        model = copy.deepcopy(self.model, shared)
        model[0].auto_model.forward = forward
        return self.call(model)


@dataclasses.dataclass
class Transcription(Forward):
    """Whisper's greedy `generate` of exactly `steps` tokens.

    The contenders' tokens soon part ways. So each one's logits are judged by those that the
    float32 model gives after the same tokens.
    """

    steps: int = 64

    def call(self, model: Any) -> Callable[[], Tensor]:
        return lambda: self._generate(model)[:, -self.steps :]

    def contender(self, name: str, model: Any) -> Contender:
        output = self._generate(model, return_dict_in_generate=True, output_logits=True)
        tokens, logits = output.sequences[:, -self.steps :], torch.stack(output.logits, 1)
        return self._judged(name, self.call(model), tokens, logits)

    def peers(self) -> dict[str, Peer]:
        return {"CTranslate2": self._in_ctranslate2}

    def _in_ctranslate2(self, folder: Path) -> list[Contender]:
        peer = ctranslate2_peer.Whisper(self.model, self._prompts, self.steps, folder)
        run = partial(peer.tokens, self.inputs)
        contender = self._judged("ctranslate2-int8", run, *peer.tokens_and_logits(self.inputs))
        return [dataclasses.replace(contender, context=apart_from_other_threads)]

    def _generate(self, model: Any, **options: Any) -> Any:
        settings = {"max_new_tokens": self.steps, "min_new_tokens": self.steps}
        if getattr(model.generation_config, "is_multilingual", False):
            options |= {"language": "en", "task": "transcribe"}
        options |= {"do_sample": False, "num_beams": 1, "force_unique_generate_call": True}
        # The text of a synthetic sound repeats itself, which would flatter speculation.
        with torch.inference_mode(), _without_warnings(), without_speculation():
            return model.generate(self.inputs.to(model.dtype), **settings, **options)

    @cached_property
    def _prompts(self) -> Tensor:
        output = self._generate(self.model, max_time=0.0, return_dict_in_generate=True)
        return torch.as_tensor(output.sequences[:, :-1])

    @cached_property
    def _encoded(self) -> Any:
        return self.model.get_encoder()(self.inputs)

    @torch.inference_mode()
    def _judged(
        self, name: str, run: Callable[[], Tensor], tokens: Tensor, logits: Tensor
    ) -> Contender:
        read = torch.cat([self._prompts, tokens[:, :-1]], 1)
        expected = self.model(encoder_outputs=self._encoded, decoder_input_ids=read).logits
        # CTranslate2 overwrites the logits of the tokens that it suppresses.
        allowed = (logits > torch.finfo(logits.dtype).min).flatten(0, 1).all(0)

        def centered(rows: Tensor) -> Tensor:
            """A shift of all logits means nothing, and a large one would hide any difference."""
            rows = rows[:, -self.steps :, allowed].float()
            return rows - rows.mean(-1, keepdim=True)

        def values(timed: Tensor) -> Tensor:
            if logits.shape[1] != self.steps or timed.shape[1] != self.steps:
                raise WrongResultError(f"{name} did not generate exactly {self.steps} tokens")
            return centered(logits)

        return Contender(name, run, centered(expected), math.inf, values=values)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Whisper's `generate` warns of its own defaults in every call."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
