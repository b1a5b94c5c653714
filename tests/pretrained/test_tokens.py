import random
from pathlib import Path

import pytest

from posx.errors import InputError
from posx.model.pretrained import tokens as module
from posx.model.pretrained.tokens import TokenizedText, symbol_tokens
from posx.tasks.base import UNSCORED
from posx.tasks.streams import Stream
from posx.tasks.text import Text
from tests.pretrained.conftest import TEXT, tokenizer

pytestmark = pytest.mark.slow


def in_tokens(content, scored=20):
    Path("corpus.txt").write_bytes(content)
    return TokenizedText(Text(Text.Options(path="corpus.txt", scored=scored)), tokenizer(False))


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


def test_text_that_is_too_short_or_not_utf_8_is_refused():
    with pytest.raises(InputError, match="too short"):
        in_tokens(TEXT.encode()).generate(4000, stream())  # it has that many bytes
    with pytest.raises(InputError, match="needs UTF-8"):
        in_tokens(TEXT.replace("e", "é").encode("latin-1")).generate(64, stream())


def test_symbols_are_distinct_tokens_and_never_special_ones():
    assert sorted(symbol_tokens(tokenizer(False), 599)) == list(range(1, 600))
    with pytest.raises(InputError, match="600 symbols"):
        symbol_tokens(tokenizer(False), 600)
