"""The `packmul` command and `packmul run`, on a tiny model and on the real demo model."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import packmul
from gguf_models import PIECES, build, write_case
from packmul._base.text import printable
from packmul.bench import language
from packmul.cli.main import main
from packmul.cli.run import DEFAULT_MODEL, demo

CLEAR_SCREEN = "\x1b[2J"
WORDS = [f"{CLEAR_SCREEN}first", "the", "a", "is", "of", "user", "assistant", "<unk>"]


def word_tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


def tiny_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=24,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture
def folder(tmp_path, capsys):
    """A model whose logits are all equal, so that it always says its first word."""
    model = tiny_llama()
    model.lm_head.weight.data.zero_()
    model.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    capsys.readouterr()
    return tmp_path


def figures(output, label):
    """The packed figure, the float one and their ratio."""
    row = re.search(rf"^{label} +([\d.]+)\D+([\d.]+).* \(b?float\d+\) +([\d.]+)$", output, re.M)
    return tuple(map(float, row.groups()))


def error_line(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) != 0
    lines = [line for line in capsys.readouterr().err.splitlines() if line and "%|" not in line]
    assert len(lines) == 1
    return lines[0]


@pytest.mark.parametrize("arguments", ["--help", "--version", "run --help", "bench --help"])
def test_help_imports_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "packmul", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "packmul" in result.stdout
    assert not re.search(r"\| +(torch|transformers)$", result.stderr, re.M)


def test_runs_a_folder(folder, capsys):
    options = ["--format", "Q8_0", "--layer-format", "lm_head=q4_0", "--perplexity-tokens", "50"]
    assert main(["run", str(folder), *options]) == 0
    output = capsys.readouterr().out
    assert "8 q8_0, 1 q4_0" in output
    assert figures(output, "perplexity") == (len(WORDS), len(WORDS), 1)
    assert "over 50 tokens" in output
    assert figures(output, "generation, tokens/s")[0] > 0
    assert figures(output, "prompt, tokens/s")[0] > 0


def test_json_has_the_comparison(folder, capsys):
    assert main(["run", str(folder), "--json", "--perplexity-tokens", "50"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["formats"] == {"q5_0": 6, "q8_0": 3}
    assert result["answer"]["text"].startswith(WORDS[0])
    assert result["comparison"]["perplexity"]["packed"] == pytest.approx(len(WORDS))
    assert result["comparison"]["bytes"]["packed"] == result["bytes"]


def test_prompt_and_answer_stay_text(folder, capsys):
    assert main(["run", str(folder), "--no-compare", "--prompt", f"the\r {CLEAR_SCREEN}"]) == 0
    output = capsys.readouterr().out
    assert r"> the\r \x1b[2J" in output
    # The answer stops where the context is full.
    assert output.count(r"\x1b[2Jfirst") == 22
    assert "\x1b" not in output
    assert "perplexity" not in output.lower()


def test_options_for_the_packed_model_alone(folder, capsys):
    options = ["--no-compare", "--json", "--pure", "--perplexity-tokens", "50"]
    twice = ["--layer-format", "lm_head=q4_0", "--layer-format", "lm_head=q4_1"]
    assert main(["run", str(folder), *options, *twice]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["formats"] == {"q5_0": 8, "q4_0": 1}
    assert result["perplexity"] == pytest.approx(len(WORDS))


def test_printable_spares_ordinary_text():
    assert printable("naïve\t中文 🙂\n") == "naïve\t中文 🙂\n"
    assert printable("\x07\x9b\u202e\udc80") == r"\x07\x9b\u202e\udc80"


def test_chat_template_is_used_when_there_is_one():
    tokenizer = word_tokenizer()
    assert demo.encode_prompt(tokenizer, "the a").tolist() == [[1, 2]]
    tokenizer.chat_template = (
        "user {{ messages[0].content }} {% if add_generation_prompt %}assistant{% endif %}"
    )
    assert demo.encode_prompt(tokenizer, "the a").tolist() == [[5, 1, 2, 6]]


def test_perplexity_matches_the_models_own_loss():
    model = tiny_llama()
    tokens = torch.randint(len(WORDS), (1, 35))
    with torch.no_grad():
        full, rest = (model(part, labels=part).loss for part in (tokens[:, :25], tokens[:, 24:]))
    expected = float(((24 * full + 10 * rest) / 34).exp())
    assert language.perplexity(model, tokens[0]) == pytest.approx(expected, rel=1e-5)


def test_float_model_gets_its_best_dtype_in_each_row(monkeypatch):
    packed, narrow, wide = tiny_llama(), tiny_llama().bfloat16(), tiny_llama()
    speeds = {
        packed: language.Speed(prompt=800, generation=60),
        narrow: language.Speed(prompt=10, generation=30),
        wide: language.Speed(prompt=200, generation=20),
    }
    monkeypatch.setattr(language, "_time_generation", lambda model, tokens: speeds[model])
    table = str(
        language.comparison(packed, {"bfloat16": narrow, "float32": wide}, word_tokenizer(), 8)
    )
    assert re.search(r"generation, tokens/s +60.0 +30.0 \(bfloat16\) +2.00", table)
    assert re.search(r"prompt, tokens/s +800.0 +200.0 \(float32\) +4.00", table)


class TestErrorsAreOneLine:
    @pytest.mark.parametrize(
        ("options", "message"),
        [
            (["--format", "q4k"], "q4_k"),
            (["--format", CLEAR_SCREEN], "[2"),
            (["--layer-format", "lm_head"], "PATTERN=FORMAT"),
            (["--layer-format", "head=q8_0"], "matches no"),
            (["--threads", "0"], "above zero"),
            ([f"--{CLEAR_SCREEN}"], "unrecognized"),
            (["--prompt", " "], "empty"),
            (["--prompt", "\udcff"], "UTF-8"),
            (["--prompt", "a " * 24], "24 tokens"),
        ],
    )
    def test_bad_option(self, folder, capsys, options, message):
        line = error_line(capsys, "run", folder, *options)
        assert message in line
        assert line.isprintable()

    def test_no_command(self, capsys):
        assert "COMMAND" in error_line(capsys)

    def test_missing_folder(self, folder, capsys):
        shutil.rmtree(folder)
        assert "does not exist" in error_line(capsys, "run", folder)

    def test_missing_tokenizer(self, folder, capsys):
        for file in folder.glob("tokenizer*"):
            file.unlink()
        assert "has no tokenizer files" in error_line(capsys, "run", folder)

    def test_an_option_of_quantize_model(self, folder):
        with pytest.raises(packmul.Error, match="calibration= is for quantize_model"):
            packmul.from_pretrained(folder, "q4_k", calibration=[])

    @pytest.mark.parametrize("place", [0, 2])
    def test_traceback_before_or_after_the_command(self, tmp_path, place):
        words = ["inspect", str(tmp_path / "missing.gguf")]
        words.insert(place, "--traceback")
        with pytest.raises(packmul.Error, match=r"missing\.gguf"):
            main(words)

    def test_missing_weight(self, folder, capsys):
        weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        del weights["model.norm.weight"]
        safetensors.torch.save_file(weights, folder / "model.safetensors")
        assert "model.norm.weight" in error_line(capsys, "run", folder)

    @pytest.mark.parametrize("config", [transformers.BertConfig, transformers.T5Config])
    def test_not_a_causal_model(self, tmp_path, capsys, config):
        config().save_pretrained(tmp_path)
        assert "needs a causal language model" in error_line(capsys, "run", tmp_path)

    @pytest.mark.parametrize(
        ("failure", "message"),
        [(KeyboardInterrupt(), "interrupted"), (RuntimeError("a\nb"), "RuntimeError: a b")],
    )
    def test_unforeseen_failure(self, monkeypatch, capsys, failure, message):
        def fail(arguments):
            raise failure

        monkeypatch.setattr(demo, "run_demo", fail)
        assert message in error_line(capsys, "run")


class TestGguf:
    @pytest.fixture
    def file(self, tmp_path):
        return tmp_path / "a model.gguf"

    def run(self, capsys, *arguments):
        assert main(["run", *map(str, arguments), "--json", "--precision", "exact"]) == 0
        return json.loads(capsys.readouterr().out)

    def saying(self, file, piece, **options):
        """A model that answers with one piece over and over."""
        model = build("llama")
        model.model.embed_tokens.weight.data[:, 0] = 100
        model.lm_head.weight.data[PIECES.index(piece), 0] = 100
        return write_case(file, "llama", model, **options)

    @pytest.mark.parametrize("case", ["llama", "flan-t5"])
    def test_answers_as_the_original_model(self, case, file, capsys):
        result = self.run(capsys, write_case(file, case), "--prompt", "ab a", "--max-new-tokens", 4)
        prompt = torch.tensor([[1, PIECES.index("▁ab"), PIECES.index("▁a")]])
        expected = build(case).generate(prompt, max_new_tokens=4)[0, -4:]
        tokenizer = packmul.load_tokenizer(file)
        assert result["answer"]["text"] == tokenizer.decode(expected, skip_special_tokens=True)
        assert (result["answer"]["new_tokens"], result["comparison"]) == (4, None)

    def test_prints_text_and_a_summary(self, file, capsys):
        self.saying(file, CLEAR_SCREEN)
        assert main(["run", str(file.parent), "--prompt", "a", "--max-new-tokens", "3"]) == 0
        output = capsys.readouterr().out
        assert "LlamaForCausalLM of 110.1 kB (weights: 16 q8_0)" in output
        assert "\n> a\n\n" + 3 * r"\x1b[2J" + "\n\nTokens: 2 in the prompt, 3 new" in output

    def test_chat_template_and_end_of_turn(self, file, capsys):
        template = "{{ messages[0].content }}<|im_end|>{% if add_generation_prompt %}<s>{% endif %}"
        self.saying(file, "<|im_end|>", keys={"tokenizer.chat_template": template})
        reply = self.run(capsys, file.parent, "--gguf-file", file.name, "--prompt", "a")["answer"]
        assert (reply["prompt_tokens"], reply["new_tokens"], reply["text"]) == (3, 1, "")

    def test_scores_the_text_when_asked(self, file, capsys):
        result = self.run(
            capsys, write_case(file, "llama"), "--perplexity-tokens", 20, "--max-new-tokens", 1
        )
        text = language.text_to_score(packmul.load_tokenizer(file), 20)
        with packmul.precision("exact"):
            expected = language.perplexity(packmul.from_pretrained(file), *text)
        assert result["perplexity"] == pytest.approx(expected)

    def test_format(self, file, capsys):
        options = ["--format", "q4_0", "--layer-format", "lm_head=q5_0", "--max-new-tokens", 1]
        result = self.run(capsys, write_case(file, "llama"), *options)
        assert result["formats"] == {"q4_0": 15, "q5_0": 1}

    @pytest.mark.parametrize(
        ("case", "keys", "options", "message"),
        [
            ("t5encoder", {}, [], "T5EncoderModel, which cannot generate"),
            ("llama", {"tokenizer.ggml.tokens": None}, [], "a model.gguf': it holds no tokenizer"),
            ("llama", {"tokenizer.chat_template": "{% if"}, [], "chat template fails"),
            ("llama", {}, ["--layer-format", "lm_head=q4_0"], "needs --format"),
            ("llama", {}, ["--pure"], "--pure needs --format"),
            ("flan-t5", {}, ["--perplexity-tokens", "9"], "needs a causal language model"),
        ],
    )
    def test_errors(self, case, keys, options, message, file, capsys):
        assert message in error_line(capsys, "run", write_case(file, case, keys=keys), *options)

    def test_cut_off_download(self, file, capsys):
        file.write_bytes(write_case(file, "llama").read_bytes()[:-1000])
        assert "a model.gguf" in error_line(capsys, "run", file)


class TestDemoModel:
    def test_fast_perplexity_is_within_half_a_percent_of_exact(self):
        model = packmul.from_pretrained(DEFAULT_MODEL, "q4_k", dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        # Chance moves the ratio by 0.2% over 1,024 tokens, and by 0.06% over these.
        tokens = language.english_tokens(tokenizer, 12289)
        with packmul.precision("exact"):
            exact = language.perplexity(model, tokens)
        with packmul.precision("fast"):
            assert language.perplexity(model, tokens) == pytest.approx(exact, rel=0.005)

    def test_command_end_to_end(self, capsys, monkeypatch):
        monkeypatch.setattr(language, "_TIMED_ROUNDS", 1)
        options = ["--max-new-tokens", "16", "--perplexity-tokens", "256"]
        assert main(["run", "--prompt", "What is the capital of France?", *options]) == 0
        output = capsys.readouterr().out
        assert "Paris" in output
        assert "rows of 576" in output
        assert figures(output, "size")[0] < 105.5  # what llama-quantize makes of it
        packed, reference, _ = figures(output, "perplexity")
        assert 5 < reference < packed < 1.1 * reference
