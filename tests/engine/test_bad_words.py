import random

import numpy as np
import pytest
import transformers as tf
from tokenizers import AddedToken, Tokenizer, decoders, models

from dynamo_mm.engine.bad_words import Spellings

PIECES = ["cat", "▁cat", "at.", "▁c", "at", "▁category", "concat", "(cat)", "ats", "cat_"]
PIECES += ["кот", "который", "東京", "東京都", "京の", "é", "▁café", "cafés", "▁ice", "e▁cr", "eam"]
LETTERS = "abé7 .東"


def spell(pieces):
    """With a token for every byte, as SentencePiece has."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + pieces
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    core.add_special_tokens(["<|im_end|>"])
    core.add_tokens([AddedToken(text, normalized=False) for text in ("</think>", "▁▁")])
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")
    return Spellings(tokenizer, len(tokenizer) + 2, tokenizer.eos_token_id)


@pytest.fixture(scope="module")
def spellings():
    return spell(PIECES)


@pytest.mark.parametrize(
    ("word", "tokens", "is_barred"),
    [
        ("cat", ["cat"], True),
        ("cat", [" cat"], True),
        ("cat", ["(cat)"], True),
        ("cat", ["cat_"], True),
        ("cat", ["c", "a", "t"], True),
        ("cat", [" c", "at."], True),
        ("cat", ["b", "cat"], True),
        ("cat", ["c", "<|im_end|>", b"", "at"], True),
        ("cat", [" category"], False),
        ("cat", ["concat"], False),
        ("cat", [" c", "ats"], False),
        ("cat", ["C", "at"], False),
        ("cat", ["c", " ", "at"], False),
        ("ice cream", ["i", "c", "e cr", "eam"], True),
        ("café", ["c", "a", "f", b"\xc3", b"\xa9"], True),
        ("café", ["c", "a", "f", b"\xc3", b"\xa8"], False),
        ("café", ["cafés"], False),
        ("кот", ["который"], False),
        ("東京", ["東京都"], True),
        ("東京", [b"\xe6", b"\x9d", b"\xb1", "京の"], True),
        ("a  b", ["a", "  ", "b"], True),
        ("end", ["<|im_end|>"], False),
        ("think", ["</think>"], False),
        ("<|im_end|>", ["<|im_end|>"], True),
        ("</think>a", ["</think>", "a"], True),
    ],
)
def test_where_a_word_counts(spellings, word, tokens, is_barred):
    known = [*spellings.bytes, b""]  # the model has more tokens than its tokenizer
    *output, last = (known.index(t if isinstance(t, bytes) else t.encode()) for t in tokens)
    assert spellings.bar((word,)).forbidden(output)[last] == is_barred


def completes(words, tokens):
    """Whether a word ends in the last token, with neither edge between one token's letters."""
    text, joints = b"", set()
    for token in tokens:
        for place in range(1, len(token)):
            sides = (
                token[:place].decode(errors="replace")[-1]
                + token[place:].decode(errors="replace")[0]
            )
            if set(sides) <= set("abé7"):
                joints.add(len(text) + place)
        text += token
    return any(
        text[:end].endswith(word) and not joints & {end - len(word), end}
        for word in map(str.encode, words)
        for end in range(len(text) - len(tokens[-1]) + 1, len(text) + 1)
    )


@pytest.mark.parametrize("seed", range(4))
def test_just_the_tokens_that_complete_a_word_are_barred(seed):
    rng = random.Random(seed)

    def text(longest):
        return "".join(rng.choices(LETTERS, k=rng.randint(1, longest)))

    spellings = spell(sorted({text(4).replace(" ", "▁") for _ in range(60)} - {"▁▁"}))
    tokens = [*set(LETTERS.encode()), *range(256, spellings.end_token)]
    by_history = 0
    for _ in range(15):
        words = tuple(text(4) for _ in range(rng.randint(1, 12)))
        bad, output = spellings.bar(words), []
        for _ in range(10):
            written, mask = [spellings.bytes[token] for token in output], bad.forbidden(output)
            expected = [completes(words, [*written, spellings.bytes[token]]) for token in tokens]
            assert mask[tokens].tolist() == expected, (words, written)
            by_history += not np.array_equal(mask, bad.forbidden([]))
            output.append(rng.choice([token for token in tokens if not mask[token]]))
    assert by_history > 10
