"""LoRAs on diffusers' models and pipelines. The oracle is diffusers on the same ones in dense."""

import copy
import warnings

import diffusers
import pytest
import safetensors.torch
import torch
import transformers
from peft import get_peft_model_state_dict
from torch import nn

import packmul
import tiny_models
from accuracy import error
from flux_models import with_original_names
from gguf_models import write
from lora_models import all_blocks, factors, held, lora_config, output, pair, randomize
from packmul import DeltaWarning, add_lora, list_loras, remove_lora

pytestmark = pytest.mark.usefixtures("exact")

CLIP_TARGETS = ["q_proj", "v_proj", "out_proj", "fc1"]
TOKENS = torch.tensor([[1, 5, 9, 2]])


def flux_pipeline(transformer, text_encoder, text_encoder_2=None):
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=transformer,
        text_encoder=text_encoder,
        text_encoder_2=text_encoder_2,
        **dict.fromkeys(("vae", "tokenizer", "tokenizer_2")),
    )


def pipelines(dtype=torch.float32):
    """A packed one and its dense twin."""
    clip = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(
            **tiny_models.ENCODER, **tiny_models.FIRST_TOKENS, vocab_size=10
        )
    )
    packmul.quantize_model(clip.eval().to(dtype), "q8_0", pure=True, progress=False)
    clips = clip, tiny_models.dense_twin(clip)
    return map(flux_pipeline, pair("flux", dtype=dtype), clips)


@torch.no_grad()
def outputs(pipeline):
    return output(pipeline.transformer, "flux"), pipeline.text_encoder(TOKENS)[0]


def errors(pipeline, expected):
    return [error(*both) for both in zip(outputs(pipeline), expected, strict=True)]


def saved_by_diffusers(dense, folder):
    options = {}
    for part, config in (
        ("transformer", lora_config("flux", lora_alpha=2, alpha_pattern={"to_k": 9})),
        ("text_encoder", lora_config(None, r=2, target_modules=CLIP_TARGETS)),
    ):
        model = copy.deepcopy(getattr(dense, part))
        model.add_adapter(config)
        options[f"{part}_lora_layers"] = get_peft_model_state_dict(randomize(model))
        options[f"{part}_lora_adapter_metadata"] = config.to_dict()
    dense.save_lora_weights(folder, **options)
    return folder


def in_kohyas_names(shapes, prefix, rank=4, alpha=3.0):
    """Random factors for layers with these weights' shapes."""
    lora = {}
    for name, shape in shapes.items():
        layer = prefix + name.removesuffix(".weight").replace(".", "_")
        lora[f"{layer}.lora_down.weight"] = 0.1 * torch.randn(rank, *shape[1:])
        lora[f"{layer}.lora_up.weight"] = 0.1 * torch.randn(shape[0], rank, *[1] * len(shape[2:]))
        lora[f"{layer}.alpha"] = torch.tensor(alpha)
    return lora


def matrices(state):
    return {name: value.shape for name, value in state.items() if value.ndim > 1}


class TestDiffusersOwnCalls:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("safe_fusing", [False, True])
    def test_load_fuse_and_unfuse(self, dtype, safe_fusing, tmp_path):
        pipeline, dense = pipelines(dtype)
        tolerance = 2e-5 if dtype == torch.float32 else 0.03
        parts = nn.ModuleList([pipeline.transformer, pipeline.text_encoder])
        blocks, plain = all_blocks(parts), outputs(pipeline)
        saved_by_diffusers(dense, tmp_path)
        for it in (pipeline, dense):
            it.load_lora_weights(tmp_path, adapter_name="style")
            it.set_adapters("style", 0.7)
        expected = outputs(dense)
        with packmul.fallbacks("error"):
            assert max(errors(pipeline, expected)) < tolerance

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DeltaWarning)
            pipeline.fuse_lora(["transformer", "text_encoder"], safe_fusing=safe_fusing)
        assert [it.category for it in caught].count(DeltaWarning) == 1
        assert pipeline.transformer.transformer_blocks[0].attn.to_q.weight.delta.shape == (64, 64)
        with packmul.fallbacks("error"):
            assert max(errors(pipeline, expected)) < tolerance

        pipeline.unfuse_lora(["transformer", "text_encoder"])
        pipeline.unload_lora_weights()
        assert torch.equal(all_blocks(parts), blocks)
        assert errors(pipeline, plain) == [0, 0]

    def test_a_fused_lora_outlives_unloading(self, tmp_path):
        pipeline, dense = pipelines()
        saved_by_diffusers(dense, tmp_path)
        for it in (pipeline, dense):
            it.load_lora_weights(tmp_path)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeltaWarning)
                it.fuse_lora(lora_scale=0.5)
            it.unload_lora_weights()
        assert max(errors(pipeline, outputs(dense))) < 2e-5


class TestPipelines:
    def test_a_file_from_diffusers(self, tmp_path):
        pipeline, dense = pipelines()
        plain = outputs(pipeline)
        dense.load_lora_weights(saved_by_diffusers(dense, tmp_path / "ink"), adapter_name="ink")
        assert min(errors(pipeline, outputs(dense))) > 0.05
        assert add_lora(pipeline, tmp_path / "ink") == "ink"
        with packmul.fallbacks("error"):
            assert max(errors(pipeline, outputs(dense))) < 2e-5
        dense.set_adapters("ink", 0.3)
        packmul.rescale_lora(pipeline, "ink", 0.3)
        assert max(errors(pipeline, outputs(dense))) < 2e-5
        assert list_loras(pipeline) == list_loras(pipeline.text_encoder) == {"ink": 0.3}
        remove_lora(pipeline, "ink")
        assert errors(pipeline, plain) == [0, 0]

    def test_one_component_at_a_time(self, tmp_path):
        pipeline, dense = pipelines()
        dense.load_lora_weights(saved_by_diffusers(dense, tmp_path))
        with pytest.raises(packmul.Error, match="parts for text_encoder and transformer"):
            add_lora(pipeline.transformer, tmp_path)
        with pytest.raises(packmul.Error, match="no tensors for 'vae'"):
            add_lora(pipeline, tmp_path, component="vae")
        add_lora(pipeline, tmp_path, component="transformer")
        assert list_loras(pipeline.text_encoder) == {}
        add_lora(pipeline.text_encoder, tmp_path, component="text_encoder")
        assert max(errors(pipeline, outputs(dense))) < 2e-5

    def test_a_file_of_the_transformer_alone(self, tmp_path):
        pipeline, dense = pipelines()
        dense.transformer.add_adapter(lora_config("flux", use_rslora=True))
        randomize(dense.transformer).save_lora_adapter(tmp_path)
        add_lora(pipeline, tmp_path)
        assert max(errors(pipeline, outputs(dense))) < 2e-5

    def test_a_fault_in_one_component_changes_none(self):
        pipeline, _ = pipelines()
        before = held(pipeline.transformer)
        lora = factors("transformer.context_embedder") | factors("lora_te3_encoder_block_0")
        with pytest.raises(packmul.Error, match=r"lacks their component.*'lora_te3_encoder"):
            add_lora(pipeline, lora)
        assert held(pipeline.transformer) == before

    @pytest.mark.parametrize(
        "name",
        [
            "lora_te3_encoder_block_0_layer_0_SelfAttention_q",
            "lora_te2_encoder_block_0_layer_0_SelfAttention_q",
            "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q",
        ],
    )
    def test_names_for_t5(self, name):
        t5 = transformers.T5EncoderModel(transformers.T5Config(**tiny_models.T5))
        add_lora(flux_pipeline(None, None, t5), factors(name))
        assert t5.encoder.block[0].layer[0].SelfAttention.q.weight.adapters == {"lora_1": 1}

    def test_kohyas_names_as_diffusers_converts_them(self):
        pipeline, dense = pipelines()
        original = matrices(with_original_names(dense.transformer.state_dict()))
        clip = matrices(dense.text_encoder.state_dict())
        # diffusers reads single blocks only at the published width.
        lora = in_kohyas_names({k: v for k, v in original.items() if "double" in k}, "lora_unet_")
        clip = {k.removeprefix("text_model."): v for k, v in clip.items() if "layers" in k}
        lora |= in_kohyas_names(clip, "lora_te1_text_model_")
        add_lora(pipeline, lora)
        dense.load_lora_weights(copy.deepcopy(lora))
        assert max(errors(pipeline, outputs(dense))) < 2e-5

    def test_xlabs_names(self):
        pipeline, dense = pipelines()
        lora = {}
        for part, rows in (("qkv_lora", 192), ("proj_lora", 64)):
            for layer in (f"double_blocks.0.processor.{part}{side}" for side in "12"):
                lora[f"{layer}.down.weight"], lora[f"{layer}.up.weight"] = factors(
                    "", rows
                ).values()
        add_lora(pipeline, lora)
        dense.load_lora_weights(copy.deepcopy(lora))
        assert max(errors(pipeline, outputs(dense))) < 2e-5


class TestOriginalFluxNames:
    """The oracle: the products added to a GGUF's values, under the file's own names."""

    @pytest.mark.parametrize("style", ["kohya", "comfy"])
    @pytest.mark.parametrize("fuse", ["never", "before", "after"])
    def test_every_layer(self, style, fuse, tmp_path):
        dense = diffusers.FluxTransformer2DModel(**tiny_models.FLUX, guidance_embeds=True).eval()
        inputs = tiny_models.inputs("flux") | {"guidance": torch.ones(2)}
        state = with_original_names(dense.state_dict())
        model = copy.deepcopy(dense)
        packmul.load_into(model, write(tmp_path / "base.gguf", "flux", state), progress=False)

        lora = {}
        with packmul.load(tmp_path / "base.gguf") as stored:
            for name, shape in matrices(state).items():
                one = in_kohyas_names({name: shape}, "lora_unet_")
                down, up, alpha = one.values()
                state[name] = stored[name].dequantize() + alpha / 4 * up @ down
                if style == "comfy":
                    layer = f"diffusion_model.{name.removesuffix('.weight')}"
                    one = {f"{layer}.{key.partition('.')[2]}": value for key, value in one.items()}
                    one[f"{layer}.diff_b"] = torch.zeros(shape[0])
                lora |= one
        path = write(tmp_path / "merged.gguf", "flux", state, format="f32")
        packmul.load_into(dense, path, progress=False)
        safetensors.torch.save_file(lora, tmp_path / "lora.safetensors")

        with torch.no_grad(), packmul.fallbacks("error"):
            plain = model(**inputs)[0]
            if fuse == "before":
                model.fuse_qkv_projections()
            add_lora(model, tmp_path / "lora.safetensors")
            if fuse == "after":
                model.fuse_qkv_projections()
            assert error(model(**inputs)[0], dense(**inputs)[0]) < 2e-5
            remove_lora(model)
            assert error(model(**inputs)[0], plain) <= (0 if fuse == "never" else 1e-6)

    def test_another_width_is_refused(self):
        lora = in_kohyas_names({"double_blocks.0.img_attn.qkv": (384, 128)}, "lora_unet_")
        with pytest.raises(packmul.Error, match=r"img_attn_qkv' \(makes \[384, 128\].*\[192, 64\]"):
            add_lora(pair("flux")[0], lora)


class TestUNet:
    @pytest.fixture
    def unets(self):
        model = diffusers.UNet2DConditionModel(
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            block_out_channels=[32, 64],
            layers_per_block=1,
            cross_attention_dim=32,
        )
        packmul.quantize_model(model.eval(), "q8_0", pure=True, progress=False)
        return model, tiny_models.dense_twin(model)

    def assert_same(self, model, dense, lora):
        inputs = torch.randn(1, 4, 8, 8), 5, torch.randn(1, 3, 32)
        with torch.no_grad():
            plain = model(*inputs)[0]
            add_lora(model, lora)
            assert (
                error(model(*inputs)[0], dense(*inputs)[0]) < 2e-5 < error(plain, dense(*inputs)[0])
            )
            remove_lora(model)
            assert torch.equal(model(*inputs)[0], plain)

    def load_with_diffusers(self, dense, lora):
        loader = diffusers.StableDiffusionXLPipeline
        state, alphas = loader.lora_state_dict(copy.deepcopy(lora), unet_config=dense.config)
        loader.load_lora_into_unet(state, alphas, dense)

    def test_kohyas_spelling_of_diffusers_names(self, unets):
        model, dense = unets
        lora = in_kohyas_names(matrices(dense.state_dict()), "lora_unet_")
        self.load_with_diffusers(dense, lora)
        self.assert_same(model, dense, lora)

    def test_original_names(self, unets):
        model, dense = unets
        resnet = {"in_layers.2": "conv1", "emb_layers.1": "time_emb_proj", "out_layers.3": "conv2"}
        names = {
            "input_blocks.0.0": "conv_in",
            "time_embed.2": "time_embedding.linear_2",
            "input_blocks.1.1.proj_in": "down_blocks.0.attentions.0.proj_in",
            "input_blocks.2.0.op": "down_blocks.0.downsamplers.0.conv",
            "input_blocks.3.0.skip_connection": "down_blocks.1.resnets.0.conv_shortcut",
            "middle_block.1.proj_out": "mid_block.attentions.0.proj_out",
            "output_blocks.3.1.transformer_blocks.0.attn2.to_v": (
                "up_blocks.1.attentions.1.transformer_blocks.0.attn2.to_v"
            ),
            "out.2": "conv_out",
        }
        for old, new in resnet.items():
            names[f"middle_block.2.{old}"] = f"mid_block.resnets.1.{new}"
            names[f"output_blocks.1.0.{old}"] = f"up_blocks.0.resnets.1.{new}"
        shapes = {old: dense.get_submodule(new).weight.shape for old, new in names.items()}
        lora = in_kohyas_names(shapes, "lora_unet_")
        self.load_with_diffusers(dense, lora)
        self.assert_same(model, dense, lora)

    def test_a_pipelines_file_on_the_unet_alone(self, unets, tmp_path):
        model, dense = unets
        config = lora_config(None, lora_alpha=20, target_modules=["to_v", "proj_in", "conv1"])
        dense.add_adapter(config)
        diffusers.StableDiffusionPipeline.save_lora_weights(
            tmp_path,
            get_peft_model_state_dict(randomize(dense)),
            unet_lora_adapter_metadata=config.to_dict(),
        )
        self.assert_same(model, dense, tmp_path)

    def test_attention_processors_of_old_diffusers(self, unets):
        model, dense = unets
        lora = {}
        for name in ("to_q", "to_k", "to_v", "to_out"):
            layer = f"unet.mid_block.attentions.0.transformer_blocks.0.attn1.processor.{name}_lora"
            lora[f"{layer}.down.weight"], lora[f"{layer}.up.weight"] = factors(
                "", size=0.3
            ).values()
        self.load_with_diffusers(dense, lora)
        self.assert_same(model, dense, lora)
