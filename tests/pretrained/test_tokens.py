import random
from copy import deepcopy
from pathlib import Path

import pytest
from tokenizers import Regex, normalizers, processors

from posx.errors import InputError
from posx.model.pretrained import tokens as module
from posx.model.pretrained.tokens import TokenizedText, first_tokens, symbol_tokens
from posx.tasks.base import UNSCORED
from posx.tasks.streams import Stream
from posx.tasks.text import Text
from tests.pretrained.conftest import TEXT, tokenizer

pytestmark = pytest.mark.slow


def in_tokens(content, scored=20, own=None):
    Path("corpus.txt").write_bytes(content)
    text = Text(Text.Options(path="corpus.txt", scored=scored))
    return TokenizedText(text, own or tokenizer(False))


def changed(**parts):
    own = deepcopy(tokenizer(False))
    for name, part in parts.items():
        setattr(own.backend_tokenizer, name, part)
    return own


def stream():
    return Stream("test", 0, count=40)


@pytest.mark.parametrize("piece", [300, 2**16])
@pytest.mark.parametrize("scored", [1, 20, 200])
def test_a_longer_example_only_adds_context_to_the_same_bytes(monkeypatch, piece, scored):
    monkeypatch.setattr(module, "_PIECE", piece)
    task = in_tokens(TEXT.replace("self", "<s>").encode(), scored)
    (short, few), (long, many) = (task.generate(length, stream()) for length in (256, 1000))
    assert (long[:, -256:] == short).all() and (many[:, -256:] == few).all()
    assert (many[:, :-256] == UNSCORED).all() and 0 not in long
    test = task.text.corpus.window("test", 0, len(task.text.corpus.span("test"))).decode()
    for tokens, targets, spelled in zip(long, many, task.scored_bytes(stream()), strict=True):
        assert task.spell_tokens([*tokens, targets[-1]]) in 2 * test
        assert task.spell_tokens(targets[targets != UNSCORED]).encode() == bytes(list(spelled[1:]))


def test_pieces_give_the_tokens_of_the_whole_text(monkeypatch):
    content = TEXT.replace("self", "sélf語").encode()
    whole = in_tokens(content).generate(1000, stream())[0]
    monkeypatch.setattr(module, "_PIECE", 300)
    assert (in_tokens(content).generate(1000, stream())[0] == whole).all()


@pytest.mark.parametrize(
    ("template", "first"), [("$A", []), ("$A X", []), ("X $A", [7]), ("X <s> $A X", [7, 0])]
)
def test_whatever_the_tokenizer_puts_first_is_found(template, first):
    marks = processors.TemplateProcessing(template, special_tokens=[("X", 7), ("<s>", 0)])
    assert first_tokens(changed(post_processor=marks)) == first


@pytest.mark.parametrize(
    "loss",
    [normalizers.Replace(Regex(" +"), " "), normalizers.Lowercase(), normalizers.Replace("e", "?")],
)
def test_text_that_the_tokenizer_loses_has_no_bits_per_byte(loss):
    with pytest.raises(InputError, match="tokenizer loses text"):
        in_tokens(TEXT.encode(), 100, changed(normalizer=loss)).generate(256, stream())


def test_the_targets_end_where_those_of_a_byte_model_do():
    task = in_tokens(TEXT.encode(), scored=100)
    as_bytes = task.text.generate(200, stream())[1].tolist()
    for ours, theirs in zip(task.scored_bytes(stream()), as_bytes, strict=True):
        assert bytes(ours.tolist()) in bytes(theirs[-140:])
    assert sum(len(row) - 1 for row in task.scored_bytes(stream())) == pytest.approx(4000, rel=0.03)


def test_characters_of_several_bytes_count_as_that_many():
    pick = random.Random(0).choices
    task = in_tokens("".join(pick(["é", "語", "🙂", " the", "\n   "], k=9000)).encode())
    for targets, spelled in zip(
        task.generate(64, stream())[1], task.scored_bytes(stream()), strict=True
    ):
        assert len(task.spell_tokens(targets[targets != UNSCORED]).encode()) == len(spelled) - 1


def test_text_that_is_too_short_is_refused():
    with pytest.raises(InputError, match="too short"):
        in_tokens(TEXT.encode()).generate(4000, stream())  # it has that many bytes


def test_symbols_are_distinct_tokens_and_never_special_ones():
    assert sorted(symbol_tokens(tokenizer(False), 599)) == list(range(1, 600))
    with pytest.raises(InputError, match="600 symbols"):
        symbol_tokens(tokenizer(False), 600)
