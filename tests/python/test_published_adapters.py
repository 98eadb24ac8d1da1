"""An adapter in the folder of another tool's quantized checkpoint is part of the model."""

import peft
import pytest

import packmul
from accuracy import error
from test_checkpoint_settings import GPTQMODEL, with_divisors, write
from tiny_models import build, formats, output


@pytest.fixture
def tuned(tmp_path):
    model = build("llama")
    write(
        tmp_path, with_divisors(model, lambda _, rows, width: (1, width)), GPTQMODEL, model.config
    )
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    return tuned


def test_it_is_applied(tuned, tmp_path, exact):
    model = packmul.from_pretrained(tmp_path, progress=False)
    assert formats(model)
    assert error(output(model, "llama"), output(tuned, "llama")) < 1e-5


def test_one_without_weights_is_refused(tuned, tmp_path):
    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(packmul.Error, match="the adapter"):
        packmul.from_pretrained(tmp_path, progress=False)
