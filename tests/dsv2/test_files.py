import codecs

import pytest

import dsv2
from dsv2.files import read_json, read_text

TEXT = "Zoë 🐝\n\n第二行\u2028still line three\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_every_editors_file_reads_the_same(tmp_path, mark, encoding, newline):
    (path := tmp_path / "a.txt").write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{\n"a": "Zoë"}'.encode("cp1252"), "line 2: this is not valid UTF-8"),
        (b'{"a": 1,\n}', "line [12].*not valid JSON"),
        (b"", "not valid JSON"),
        (b"[1]", "must hold a JSON object"),
        (b"[" * 200_000, "nests too deeply|not valid JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b" " * 300_001, "larger than the limit of 300,000 bytes"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_by_name(tmp_path, data, message):
    (path := tmp_path / "a.json").write_bytes(data)
    with pytest.raises(dsv2.Error, match=rf"a\.json.*({message})"):
        read_json(path, limit=300_000)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(dsv2.Error, match=f"Cannot read {path}"):
            read_text(path)
