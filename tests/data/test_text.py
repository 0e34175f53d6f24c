import json

import numpy as np
import pytest

from jqnn import zoo
from tests.language import CHARACTERS, TEXT, tokenizer


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_windows_are_the_same_however_the_text_was_saved(tmp_path, encoding, newline):
    (file := tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    expected = np.int32([CHARACTERS.index(c) for c in TEXT[:66]]).reshape(6, 11)
    np.testing.assert_array_equal(tokenizer().windows(file, 11), expected, strict=True)
    np.testing.assert_array_equal(tokenizer().windows(file, 11, 2), expected[:2])
    np.testing.assert_array_equal(tokenizer().windows(file, 11, 99), expected)


def test_each_window_begins_with_the_start_token_that_the_model_expects(tmp_path):
    (file := tmp_path / "a.txt").write_text("abcdefg")
    own = tokenizer()
    own.start = 25
    assert own.windows(file, 3).tolist() == [[0, 1, 2], [3, 4, 5]]
    own.adds_start = True
    expected = np.int32([[25, 0, 1], [25, 2, 3], [25, 4, 5]])
    np.testing.assert_array_equal(own.windows(file, 3), expected, strict=True)
    np.testing.assert_array_equal(own.windows(file, 3, 2), expected[:2])


def test_a_batch_has_special_tokens_padding_and_a_mask():
    ends = {"type": "BertProcessing", "cls": ["y", 24], "sep": ["z", 25]}
    whole = json.loads(tokenizer().definition) | {"post_processor": ends}
    own = zoo.Tokenizer(json.dumps(whole), padding=9)
    found = own.encode_batch(["abcd", "b", ""])
    ids = np.int32([[24, 0, 1, 2, 3, 25], [24, 1, 25, 9, 9, 9], [24, 25, 9, 9, 9, 9]])
    np.testing.assert_array_equal(found["input_ids"], ids, strict=True)
    np.testing.assert_array_equal(found["attention_mask"], np.int32(ids != 9), strict=True)
    cut = own.encode_batch(np.array(["abcd", "b"]), max_length=4)["input_ids"]
    assert cut.tolist() == [[24, 0, 1, 25], [24, 1, 25, 9]]
    assert own.encode("abcdef").tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="max_length"):
        own.encode_batch(["abcd"], max_length=2)
    for texts in ("abc", [], [1], None):
        with pytest.raises(TypeError, match="texts must be a list"):
            own.encode_batch(texts)


def test_a_text_with_few_tokens_for_its_size_is_read_far_enough(tmp_path):
    (file := tmp_path / "a.txt").write_text("#" * 9000 + TEXT * 99, "utf-8")  # "#" has no token
    own = tokenizer()
    assert own.decode(own.windows(file, 20, 3).ravel()) == TEXT[:60]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"abc", "too short: it has 3 tokens, and one window takes 8"),
        ("the café".encode("cp1252") * 9, "save it as UTF-8"),
        ("the cafe".encode("utf-16") * 9, "save it as UTF-8"),
        ("the cafe".encode("utf-16-le") * 9, "zero bytes"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not text"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (file := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.txt.*{message}"):
        tokenizer().windows(file, 8)
