import numpy as np
import pytest

from tests.language import CHARACTERS, TEXT, tokenizer


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")],
)
def test_windows_are_the_same_however_the_text_was_saved(tmp_path, encoding, mark, newline):
    (file := tmp_path / "a.txt").write_text(mark + TEXT, encoding, newline=newline)
    expected = np.int32([CHARACTERS.index(c) for c in TEXT[:66]]).reshape(6, 11)
    np.testing.assert_array_equal(tokenizer().windows(file, 11), expected, strict=True)
    np.testing.assert_array_equal(tokenizer().windows(file, 11, 2), expected[:2])
    np.testing.assert_array_equal(tokenizer().windows(file, 11, 99), expected)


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
        ("the cafe".encode("utf-16-le") * 9, "zero bytes"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not text"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (file := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.txt.*{message}"):
        tokenizer().windows(file, 8)
