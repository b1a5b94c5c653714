"""A task in a pretrained model's tokens: text through its tokenizer, and one token a symbol."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from posx import limits
from posx.errors import InputError
from posx.tasks.base import Task, blank_examples
from posx.tasks.needle import Needle
from posx.tasks.streams import Integers, Stream
from posx.tasks.text import Text

_PIECE = 2**16  # bytes that are tokenized at a time
_MARGIN = 1024  # bytes on each side of a piece, so that its edges cut no word
_CONTINUATION = 16  # tokens, for `posx predict`


def first_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before each text, such as a BOS."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    return marked["input_ids"][: marked["special_tokens_mask"].index(0)]


def symbol_tokens(tokenizer: Any, wanted: int) -> list[int]:
    """A token for each of a task's symbols, drawn evenly from the whole vocabulary.

    Not whole words: small models guess what follows a word from habit, and hardly copy them.
    """
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    ordinary = sorted(set(tokenizer.get_vocab().values()) - special)
    if len(ordinary) < wanted:
        raise InputError(
            f"the task has {wanted:,} symbols, and the model's tokenizer only {len(ordinary):,} "
            "tokens; give the task fewer"
        )
    return [ordinary[at] for at in Stream("symbol tokens").distinct(len(ordinary), wanted)[0]]


@lru_cache(maxsize=1)  # a copy takes as long as scoring hundreds of tokens
def _exact_copy(tokenizer: Any) -> Any:
    """A tokenizer that adds nothing to a text, and drops nothing."""
    backend = tokenizer.backend_tokenizer
    exact = type(backend).from_str(backend.to_str())
    exact.post_processor = None  # which adds markers, and trims spaces from offsets
    exact.encode_special_tokens = True  # "<|endoftext|>" in a corpus is text
    exact.no_truncation()
    exact.no_padding()
    return exact


class TokenizedText(Task):
    """The text task. An example's targets are the tokens that end in its last `scored` bytes.

    The corpus is tokenized in overlapping pieces that have fixed places in it. So no token changes
    with the length, and a longer example only adds context.
    """

    fixed_targets = limits.LENGTH  # only the targets are scored, however many they are
    min_length = 2

    def __init__(self, text: Text, tokenizer: Any) -> None:
        super().__init__(text.options)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("to score text, the model needs a tokenizer.json that gives offsets")
        self.text = text
        self.vocab_size = len(tokenizer)
        self.report_metrics = text.report_metrics
        self.baseline_name = text.baseline_name
        self._tokenizer = tokenizer
        self._exact = _exact_copy(tokenizer)
        self._piece = lru_cache(maxsize=256)(self._tokenize)

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        tokens, targets = blank_examples(random.count, length, 0)
        for row, end in enumerate(self.text.ends(random)):
            answer, (first, last) = self._targets(random.split, end)
            self._require_round_trip(self.text.corpus.window(random.split, last, last - first))
            scored = len(answer)
            if scored > length:
                raise InputError(f"the targets take more than {length} tokens; lower task.scored")
            window = self._window(random.split, end, length + 1)[0]
            tokens[row] = window[:-1]
            targets[row, -scored:] = window[-scored:]
        return tokens, targets

    def scored_bytes(self, random: Stream) -> list[Integers]:
        """For each example of `generate`, the byte before its targets and then their own bytes."""
        found = []
        for end in self.text.ends(random):
            first, last = self._targets(random.split, end)[1]
            spelled = self.text.corpus.window(random.split, last, last - first + 1)
            found.append(np.frombuffer(spelled, np.uint8).astype(np.int64))
        return found

    def chance(self, length: int) -> float:
        return 1 / self.vocab_size

    def read_typed(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        return typed, _CONTINUATION

    def spell_tokens(self, tokens: list[int]) -> str:
        return self._exact.decode(tokens, skip_special_tokens=False)

    def _require_round_trip(self, raw: bytes) -> None:
        """A tokenizer that loses text has less to predict, so its bits per byte are too low."""
        text = f".{_as_text(raw)}."  # tokenizers may add or drop a space at either end
        back = self.spell_tokens(self._exact.encode(text).ids).strip(" ")
        if back != text:
            wrong = next((n for n, own in enumerate(text) if back[n : n + 1] != own), len(text))
            at = max(1, wrong - 5)
            raise InputError(
                f"the model's tokenizer loses text, so it has no bits per byte here: "
                f"{text[at : at + 20]!a} comes back as {back[at : at + 20]!a}; "
                "set task.path to text that it keeps whole"
            )

    def _targets(self, split: str, end: int) -> tuple[Integers, tuple[int, int]]:
        """The tokens, at least one, and the offsets in the split of their first and last edge."""
        wanted = 64
        while True:
            tokens, edges = self._window(split, end, wanted, insist=False)
            before = np.flatnonzero(edges <= min(end - self.options.scored, edges[-1] - 1))
            if len(before):
                return tokens[before[-1] + 1 :], (int(edges[before[-1]]), int(edges[-1]))
            if len(tokens) < wanted:
                raise InputError(f"the {split} text is too short; lower task.scored")
            wanted *= 4

    def _window(
        self, split: str, end: int, wanted: int, insist: bool = True
    ) -> tuple[Integers, Integers]:
        """The last tokens that end by this offset, and where each of them ends."""
        size = len(self.text.corpus.span(split))
        all_tokens: list[Integers] = []
        all_edges: list[Integers] = []
        have = 0
        for start, tokens, edges in self._pieces_back_from(split, end):
            kept = (end - size < edges) & (edges <= end)  # no byte comes twice
            all_tokens.insert(0, tokens[kept])
            all_edges.insert(0, edges[kept])
            have += int(kept.sum())
            if have >= wanted or start <= end - size:
                break
        if insist and have < wanted:
            raise InputError(
                f"{self.text.describe_data()} is too short: its {split} part has {have:,} of this "
                "model's tokens; use more data, or lower eval.lengths"
            )
        return np.concatenate(all_tokens)[-wanted:], np.concatenate(all_edges)[-wanted:]

    def _pieces_back_from(self, split: str, end: int) -> Iterator[tuple[int, Integers, Integers]]:
        """As for bytes, the split's own end comes before its start, at negative offsets."""
        size = len(self.text.corpus.span(split))
        for index in count(end // _PIECE, -1):
            lap, piece = divmod(index, -(-size // _PIECE))
            tokens, edges = self._piece(split, piece * _PIECE)
            yield lap * size + piece * _PIECE, tokens, lap * size + edges

    def _tokenize(self, split: str, start: int) -> tuple[Integers, Integers]:
        """A piece's tokens, and the offset in the split at which each of them ends."""
        corpus = self.text.corpus
        size = len(corpus.span(split))
        first = max(0, start - _MARGIN)
        last = min(start + _PIECE + _MARGIN, size)
        raw = corpus.window(split, last, last - first)
        text = _as_text(raw)
        encoded = self._exact.encode(text)
        continues = np.frombuffer(text.encode(), np.uint8) & 0xC0 == 0x80
        character_starts = np.append(np.flatnonzero(~continues), len(raw))
        ends = first + character_starts[[end for _, end in encoded.offsets]]
        own = (start < ends) & (ends <= start + _PIECE)
        return np.array(encoded.ids, np.int64)[own], ends[own]


def _as_text(raw: bytes) -> str:
    """Each byte of a character that an edge cuts becomes a "?"."""
    return raw.decode(errors="surrogateescape").encode(errors="replace").decode()


class TokenizedNeedle(TokenizedText):
    """The needle task. Its facts go between the haystack's tokens, and its targets are a code's."""

    def __init__(self, needle: Needle, tokenizer: Any) -> None:
        super().__init__(needle.haystack, tokenizer)
        self.needle = needle
        self.report_metrics = needle.report_metrics

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        tokens, targets = blank_examples(random.count, length, 0)
        ends = random.integers(len(self.text.corpus.span("train")), 1)[:, 0].tolist()
        for row, facts in enumerate(self.needle.facts(random)):
            sentences = [(depth, self._fact(prompt, code)[0]) for depth, prompt, code in facts]
            sentence, answer = self._fact(*facts[0][1:])
            question = sentence[: answer.stop - 1]  # with all of the answer but its last token
            room = length - len(question) - sum(len(hidden) for _, hidden in sentences)
            if room < 1:
                raise InputError(
                    f"the facts leave no room for text in {length} tokens; lower task.decoys, or "
                    "raise eval.lengths"
                )
            text = self._window("train", ends[row], room)[0].tolist()
            for depth, hidden in sorted(sentences, reverse=True):  # so that no place shifts
                place = round(depth * room)
                text[place:place] = hidden
            tokens[row] = text + question
            targets[row, answer.start - answer.stop :] = sentence[answer]
        return tokens, targets

    def exact_chance(self, length: int) -> float:
        return self.needle.exact_chance(length)

    def _fact(self, prompt: str, code: int) -> tuple[list[int], slice]:
        """The sentence's tokens, and those of them that spell the code and the space before it."""
        stated = f"{prompt} {code}"
        encoded = self._exact.encode(f"{stated}.\n")
        first = sum(end <= len(prompt) for _, end in encoded.offsets)
        answer = slice(first, sum(start < len(stated) for start, _ in encoded.offsets))
        if str(code) not in self.spell_tokens(encoded.ids[answer]).replace(" ", ""):
            raise InputError(f"the model's tokenizer can't spell a needle's code, such as {code}")
        return encoded.ids, answer
