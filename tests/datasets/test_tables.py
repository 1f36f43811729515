import csv
import io
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.datasets.records import TableFormat
from service.datasets.texts import read_rows, read_texts
from service.errors import InvalidError

ROWS = [('Good, "very"; good', "yes"), ("café", "no")]
CLEAN_CSV = 'text,label\n"Good, ""very""; good",yes\ncafé,no\n'
FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "Excel": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "old Mac": CLEAN_CSV.replace("\n", "\r"),
    "semicolons": 'sep=;\nText ; LABEL\n"Good, ""very""; good";yes\n;\ncafé; no\n',
    "title": f"Reviews, spring\n\n{CLEAN_CSV}\n,\n",
    "tabs": 'id\tlabel\ttext\n1\tyes\tGood, "very"; good\n2\tno\tcafé\n',
    "quoted tabs": 'text\tlabel\n"Good, ""very""; good"\tyes\ncafé\tno\n',
    "doccano": '{"text": "Good, \\"very\\"; good", "label": ["yes"]}\n'
    '{"text": "café", "label": ["no"]}',
    "fastText": '__label__yes Good, "very"; good\n__label__no café\n',
    "other text name": CLEAN_CSV.replace("text", "review"),
    "JSON array": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1),
    "JSON Lines": '{"Text": "Good, \\"very\\"; good", "label": "yes"}\n\n'
    '{"text": "café", "label": "no", "id": 2}',
}


def generate_texts(template, alphabet, max_size):
    """`st.from_regex` and `st.text` first build a Unicode table, which takes seconds."""
    return st.lists(st.sampled_from(alphabet), max_size=max_size).map("".join).map(template.format)


@pytest.fixture(scope="module")
def read_pairs(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "data.csv"

    def write_and_read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(row.text, row.label) for row in read_rows([path], TableFormat(**options))]

    return write_and_read


@pytest.mark.parametrize("case", FILE_VARIANTS)
def test_each_file_variant_gives_the_same_rows(read_pairs, case):
    assert read_pairs(FILE_VARIANTS[case]) == ROWS


@given(
    st.lists(generate_texts("a{}z", 'az,;|\t"\n 好', 12), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_csv_writer_output_round_trips(read_pairs, texts, delimiter):
    if delimiter == "\t":  # with both a tab and a line break, a cell reads as two rows
        texts = [text.replace("\t", " ") if "\n" in text else text for text in texts]
    rows = [(text, "x") for text in texts]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *rows])
    assert read_pairs(file.getvalue()) == rows


@given(
    st.lists(
        generate_texts("a{}z", 'az" ,', 6)
        | generate_texts('"a{}z', 'az" ,', 6)
        | generate_texts('a{}"', "az ", 4),
        min_size=1,
    )
)
def test_literal_quotes_in_a_tsv_stay_in_their_row(read_pairs, texts):
    rows = [(text, "x") for text in texts]
    assert read_pairs("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)) == rows
    assert read_pairs("label\ttext\n" + "".join(f"x\t{text}\n" for text in texts)) == rows


def test_a_workbook_is_read_and_several_matching_sheets_require_the_sheet_option(tmp_path):
    workbook = openpyxl.Workbook()
    path = tmp_path / "data.xlsx"
    workbook.active.append(["Notes"])
    for name in ("train", "test"):
        sheet = workbook.create_sheet(name)
        for row in [["Tickets"], [], ["Text", "Label"], [name, 1], [404, "b"]]:
            sheet.append(row)
    workbook.save(path)
    with pytest.raises(InvalidError, match="--sheet"):
        read_rows([path], TableFormat())
    rows = read_rows([path], TableFormat(sheet="test"))
    assert [(row.text, row.label) for row in rows] == [("test", "1"), ("404", "b")]
    assert rows[0].location.endswith("line 4")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InvalidError, match="not a valid"):
        read_rows([path], TableFormat())


@pytest.mark.parametrize("missing_value", ["NaN", "null", '"nan"', '"#N/A"', "[]"])
def test_a_missing_label_is_skipped(read_pairs, capsys, missing_value):
    rows = read_pairs(
        '{"text": "a", "label": "x"}\n' * 10 + f'{{"text": "b", "label": {missing_value}}}'
    )
    assert rows == [("a", "x")] * 10
    assert "line 11: the label is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Call, text, or write\n\nb\n"),
        ("piped", 'id, text\n1, "Call, text, or write"\n2, b\n'),
        ("a.csv", "text\nCall, text, or write\nb\n"),
        ("a.txt", "id\ttext\n1\tCall, text, or write\n2\tb\n"),
    ],
)
def test_read_texts_requires_no_label_column(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_texts(tmp_path / name, TableFormat()) == ["Call, text, or write", "b"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("case", ["JSON array", "JSON Lines"])
def test_both_json_layouts_are_read_under_either_suffix(tmp_path, name, case):
    (tmp_path / name).write_text(FILE_VARIANTS[case])
    assert read_texts(tmp_path / name, TableFormat()) == [text for text, _ in ROWS]


def test_certainties_accept_decimal_commas_and_percentages(tmp_path):
    (path := tmp_path / "a.csv").write_text("text;label;p\na;x;0.75\nb;x;0,75\nc;x;75%\n")
    assert {row.certainty for row in read_rows([path], TableFormat(certainty_column="p"))} == {0.75}


def test_columns_and_the_encoding_are_configurable(read_pairs):
    content = CLEAN_CSV.replace("text,label", "Satz,Urteil").encode("cp1252")
    assert read_pairs(content, text_column="satz", label_column="urteil", encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.encode("cp1252"), "line 3: this is not utf-8"),
        ("good,yes\nbad,no\n", "no header with the columns 'text' and 'label'"),
        ('text,label\n"open,yes\nbad,no\n', "line 2: a quote is not closed"),
        ("text,label\ngood, really,yes\n", "line 2: it has more cells"),
        ("text,label,Label\na,b,c\n", "two columns are named 'label'"),
        ("text,label\n", "no items"),
        ("id,label\none,a\ntwo,b\n", "no header with the columns 'text'"),
        ("ticket,label\nT-1,a\nT-2,b\n", "no header with the columns 'text'"),
        ('{"text": "a", "label": ["x", "y"]}', r"several labels, \['x', 'y'\]"),
        ('text,label\n"Where,a\nLost,b\nA 27",a\nFine,b\n', "line 2: a quote joins 3 rows"),
        (b"text,label\n" + b"a,b\n" * 9000 + b"\xe9,b\n", "line 9002: this is not"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_ambiguous_file_is_rejected_with_its_cause(read_pairs, content, message):
    with pytest.raises(InvalidError, match=message):
        read_pairs(content)


def test_a_bad_row_is_reported_and_label_spellings_are_merged(read_pairs, capsys):
    rows = read_pairs("text,label\n" + "good,Spam\n" * 20 + ",Spam\nbad,ｓpam.\n")
    assert (len(rows), {label for _, label in rows}) == (21, {"Spam"})
    assert "data.csv, line 22: the text is empty" in capsys.readouterr().err


def test_merged_cells_are_repeated_and_escapes_are_decoded(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["text", "label"], ["a_x000D_\nb", "x"], ["c"], ["d"], ["e", "y"], ["f"]]:
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B4")
    workbook.active.merge_cells("B5:C6")
    workbook.save(path := tmp_path / "data.xlsx")
    rows = [(row.text, row.label) for row in read_rows([path], TableFormat())]
    assert rows == [("a\nb", "x"), ("c", "x"), ("d", "x"), ("e", "y"), ("f", "y")]


@pytest.mark.parametrize("label", ["a,b", "B, a", "a|b", "['a', 'b']"])
def test_a_row_that_lists_several_labels_is_skipped(read_pairs, capsys, label):
    rows = read_pairs("text\tlabel\n" + "x\ta\nx\tb\nx\ta, other\n" * 4 + f"x\t{label}\n")
    assert {label for _, label in rows} == {"a", "b", "a, other"}
    assert "line 14: it has several labels" in capsys.readouterr().err


@pytest.mark.parametrize("template", ["{}\t{}\n", "{},{}\n", "{};{}\n"])
def test_columns_without_a_header_are_not_read_as_plain_lines(tmp_path, template):
    lines = map(template.format, ["Good", "Fine", "Bad", "Poor"], ["yes", "yes", "no", "no"])
    (path := tmp_path / "a.txt").write_text("".join(lines))
    with pytest.raises(InvalidError, match=r"no header.*--lines"):
        read_texts(path, TableFormat())
    path.write_text("Hi, it broke, thanks\nHi, it is late, thanks\n")
    assert len(read_texts(path, TableFormat())) == 2


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16"])
def test_the_decoding_error_suggests_an_encoding_that_reads_the_file(read_pairs, encoding):
    content = "text,label\n很好,好评\n".encode(encoding)
    with pytest.raises(InvalidError, match=encoding):
        read_pairs(content)
    assert read_pairs(content, encoding=encoding) == [("很好", "好评")]


def test_a_directory_of_text_files_for_each_class_is_read(tmp_path):
    for name in "no/a.txt", "no/.hidden.txt", "yes/more/b.TXT", "yes/b.png", "README.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes("\ufeffone\r\ntwo\r\n".encode())
    rows = [(row.text, row.label) for row in read_rows([tmp_path], TableFormat())]
    assert rows == [("one\ntwo", "no"), ("one\ntwo", "yes")]
