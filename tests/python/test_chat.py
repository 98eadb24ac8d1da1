"""`packmul chat`, against transformers' answers to the whole conversation with no cache kept."""

import io
import sys
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

import packmul
from chat_models import TEMPLATE, byte_tokenizer, generated, turn, write_chat_model
from packmul._base.text import printable
from packmul.cli.chat import terminal
from packmul.cli.main import main
from packmul.cli.run.loading import ModelSource
from packmul.cli.run.text import TextStream

LENGTH = 12
LINES = ["What is gravity?", "Why?", "Say more."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def chat(monkeypatch, capsys):
    """Its result's `reads` has the length of each stretch of several tokens that the model read."""
    reads, load = [], ModelSource.load

    def load_watched(source):
        model = load(source)
        model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: reads.append(ids[0].numel())
        )
        return model

    monkeypatch.setattr(ModelSource, "load", load_watched)

    def chat(folder, lines, *options, is_typed=False):
        stdin = io.StringIO("".join(f"{it}\n" for it in lines))
        stdin.isatty = lambda: is_typed
        monkeypatch.setattr(sys, "stdin", stdin)
        capsys.readouterr()
        usual = f"--format q8_0 --pure --precision exact --max-new-tokens {LENGTH}".split()
        status = main(["chat", str(folder), *usual, *options])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, reads=[n for n in reads if n > 1])

    return chat


def transcript(folder, lines, history=(), **options):
    samples = "do_sample" in options  # the unfused model draws other tokens
    model = packmul.from_pretrained(folder, "q8_0", pure=True, fuse=samples, progress=False)
    tokenizer, turns, text = packmul.load_tokenizer(folder), list(history), ""
    if samples:
        torch.manual_seed(7)
    for line in lines:
        turns.append(turn("user", line))
        with packmul.precision("exact"):
            turns.append(turn("assistant", generated(model, tokenizer, turns, LENGTH, **options)))
        text += printable(turns[-1]["content"]) + "\n"
    return text


def test_a_turn_reads_only_what_is_new(chat, folder):
    system = "Be brief. " * 20
    result = chat(folder, LINES, "--system", system)
    assert result.out == transcript(folder, LINES, [turn("system", system)])
    first, *later = result.reads
    assert len(later) == 2
    assert max(later) < len(system) < first
    assert result.err.count(f"cut off after {LENGTH} tokens") == 3


def test_a_cache_that_cannot_go_back_is_filled_again(chat, tmp_path):
    folder = write_chat_model(tmp_path, "Mistral", sliding_window=8)
    assert chat(folder, LINES).out == transcript(folder, LINES)


def test_clear_forgets_and_exit_leaves(chat, folder):
    result = chat(folder, [LINES[0], "", "/clear", LINES[1], "/exit", LINES[2]])
    assert result.out == transcript(folder, LINES[:1]) + transcript(folder, LINES[1:2])


def test_a_seed_gives_the_samples_of_generate(chat, folder):
    result = chat(folder, LINES, "--temperature", "1.5", "--seed", "7")
    assert result.out == transcript(folder, LINES, do_sample=True, temperature=1.5)


def test_the_oldest_turns_make_room(chat, folder):
    result = chat(folder, LINES[:2], "--context", "64")
    assert result.out == transcript(folder, LINES[:1]) + transcript(folder, LINES[1:2])
    assert result.err.count("no longer fit") == 1


def test_a_line_that_is_too_long_ends_a_script_but_not_a_session(chat, folder):
    lines, complaint = ["a" * 70, LINES[1]], "the prompt has 88 tokens, and the context holds 64"
    script = chat(folder, lines, "--context", "64")
    assert (script.status, script.out) == (1, "")
    assert complaint in script.err
    session = chat(folder, lines, "--context", "64", is_typed=True)
    assert session.status == 0
    assert complaint in session.err
    assert transcript(folder, LINES[1:2]) in session.out


def test_ctrl_c_stops_only_the_answer(chat, folder, monkeypatch):
    shown = []

    def show(text):
        shown.append(text)
        if len(shown) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "_show", show)
    assert "Stopped" in chat(folder, LINES[:2]).err
    history = [turn("user", LINES[0]), turn("assistant", "".join(shown[:5]))]
    assert printable("".join(shown[5:])) + "\n" == transcript(folder, LINES[1:2], history)


def test_what_cannot_work_is_refused_before_loading(chat, folder, tmp_path, monkeypatch):
    monkeypatch.delattr(ModelSource, "load")
    assert "the model's context holds 1024" in chat(folder, LINES, "--context", "2000").err
    template = write_chat_model(tmp_path) / "chat_template.jinja"
    assert template.read_text() == TEMPLATE
    template.unlink()
    assert "has no chat template" in chat(tmp_path, LINES).err


def streamed(stream, tokens):
    pieces = [stream.add(it) for it in tokens if not stream.has_stopped]
    return [*pieces, stream.finish()]


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("é€", [], ["", "é", "", "", "€", ""]),
        ("aaab!", ["aab"], ["", "", "a", "", ""]),
        ("abxa", ["abc"], ["", "", "abx", "", "a"]),
        ("xabc", ["bc", "abc"], ["x", "", "", "", ""]),
    ],
)
def test_text_is_held_back_only_while_it_is_uncertain(text, stops, pieces):
    tokenizer = byte_tokenizer()
    assert streamed(TextStream(tokenizer, stops), tokenizer(text).input_ids) == pieces


def test_a_continuation_keeps_the_space_before_its_first_word():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    backend.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert streamed(TextStream(tokenizer), [1, 0]) == ["b", " a", ""]
    assert streamed(TextStream(tokenizer, continues=[0]), [1, 0]) == [" b", " a", ""]
