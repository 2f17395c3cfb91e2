import json

import pytest

from support.tables import content


def read(write, value, **options):
    return content(write(json.dumps(value), "meta.json"), **options)


def test_an_object_keyed_by_path_has_the_key_first(write):
    found = read(write, {"a/1.jpg": {"label": 1}, "a/2.jpg": {"label": 2, "key": "x"}})
    assert found == {"key": ["a/1.jpg", "a/2.jpg"], "label": [1, 2], "key.1": [None, "x"]}
    assert read(write, {"1.jpg": ["a", "b"], "2.jpg": []})["value"] == [["a", "b"], []]
    assert read(write, {"cat": 0, "dog": 1}) == {"key": ["cat", "dog"], "value": [0, 1]}


def test_a_repeated_key_is_two_rows(write):
    assert content(write('{"1.jpg": 0, "1.jpg": 1}', "meta.json"))["value"] == [0, 1]


def test_json_lines_are_known_by_content_and_their_last_row_counts(write):
    lines = ['{"a": 1, "when": "2024-01-02"}'] * 3 + ["", '{"a": 0.5, "late": {"b": [1]}}']
    assert content(write("\n".join(lines), "meta.json")) == {
        "a": [1.0, 1.0, 1.0, 0.5],
        "when": ["2024-01-02"] * 3 + [None],
        "late": [None, None, None, {"b": [1]}],
    }


def test_ids_beyond_int64_stay_distinct(write):
    assert read(write, [{"id": 2**64}, {"id": 2**64 + 1}])["id"] == [str(2**64), str(2**64 + 1)]


def test_values_of_several_kinds_are_as_written(write):
    values = [1, "1", [2, 3], True, None, 0.5, {"b": "x"}]
    found = read(write, [{"a": value} for value in values])["a"]
    assert json.dumps(found) == json.dumps(values)
    texts = read(write, [{"a": 1}, {"a": "x"}, {"a": [2]}], dtype={"a": str})
    assert texts["a"] == ["1", "x", "[2]"]


def test_an_ambiguous_object_says_which_option_settles_it(write):
    value = {"images": [{"id": 1}], "annotations": [{"id": 2}, {"id": 3}]}
    with pytest.raises(ValueError, match="record_path="):
        read(write, value)
    assert read(write, value, record_path="annotations") == {"id": [2, 3]}
    columns = {"path": ["a", "b", "c"], "tag": ["d", "e", "f"]}
    with pytest.raises(ValueError, match="orient='index'"):
        read(write, columns)
    assert read(write, columns, orient="index")["key"] == ["path", "tag"]
    with pytest.raises(ValueError, match="If each is a column"):
        read(write, {"f1": {"0": 1, "1": 2}, "f2": {"0": 3, "1": 4}})


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ('{"a": 1}\n\n{"a": \n', "a.jsonl", "a.jsonl, line 3: not valid JSON"),
        ('{"a": 1}\n{"a": 2},{"a": 3}\n', "a.jsonl", "line 2: not valid JSON"),
        ('\n[{"a": 1},\n{"a": oops}]', "a.json", "a.json, line 3: not valid JSON"),
        ('[{"a": 1}, {"a": 2}', "a.json", "a.json cannot be read as JSON.*truncated"),
        ('[{"a": 1},]', "a.json", "not valid JSON"),
        ('[\n{"a": 1}] [{"a": 2}]', "a.json", "text follows its last bracket"),
        ("[" * 100_000, "a.json", "60 levels"),
        ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "a.jsonl", "60 levels"),
        ('{"a": ' + "[" * 70 + "]" * 70 + "}", "a.jsonl", "60 levels"),
    ],
    ids=range(9),
)
def test_bad_json_names_the_file_and_the_line(write, text, name, message):
    with pytest.raises(ValueError, match=message):
        content(write(text, name))
