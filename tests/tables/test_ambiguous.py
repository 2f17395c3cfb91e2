"""A file is read right, or refused with keywords that each give one of its readings."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest

from partition import PreloadedDataset, Table
from support.internals import shrink
from support.tables import content


def readings(path, cause, **keywords):
    """Return the table under each of the keywords that its refusal offers."""
    with pytest.raises(ValueError, match=cause) as refusal:
        content(path, **keywords)
    offers = re.findall(r"Table\(\.\.\., (.*?)\) (?:if|for|to) ", str(refusal.value))
    return [content(path, **keywords | eval(f"dict({each})", {"csv": csv})) for each in offers]


def column(write, cells, sep=","):
    quoted = [f'"{cell}"' if sep in cell else cell for cell in cells]
    return write(f"id{sep}v\n" + "".join(f"{n}{sep}{cell}\n" for n, cell in enumerate(quoted)))


@pytest.mark.parametrize(
    "text",
    [
        "apple,red\nlime,green\nplum,blue\n",
        "Hello there\tHallo\nGood day\tGuten Tag\nThanks\tDanke\n",
        pd.DataFrame(np.arange(10, 16).reshape(2, 3)).to_csv(index=False),
        pd.DataFrame(np.arange(10, 14).reshape(2, 2)).to_csv(index=False),
        pd.Series([0.5, 1.5]).to_csv(index=False),
        "Hello\tHallo\nHow are you today\tWie geht es dir\nSee you next week\tBis zur Woche\n",
        "2019,2020\n7,9\n8,3\n",
        "text\napple\nhouse\n",
        "label\napple\nhouse\n",
        "it,es\ndog,hund\nhouse,haus\n",
        "english,french\nspanish,german\ndutch,hindi\n",
        "color,farbe\ndog,hund\nhouse,haus\n",
        "city,Stadt\ndog,Hund\nhouse,Haus\n",
        "word\tWort\ndog\tHund\nhouse\tHaus\n",
        "Great product\nWaste of money\nIt broke in a day.\n",
        "Good question,Gute Frage\nGood day,Guten Tag\nSee you,Bis bald\n",
    ],
)
def test_a_first_row_that_could_be_names_or_data(write, text):
    found = readings(write(text), "could be names or data")
    assert sorted(len(next(iter(each.values()))) for each in found) == [2, 3]


@pytest.mark.parametrize(
    "text",
    [
        "english,german\nHello there,Hallo\nThanks,Danke\n",
        "country,capital\nFrance,Paris\nPeru,Lima\n",
        "Name,City\nAlice,Paris\nBob,Lima\n",
        "review,sentiment\nI liked the name,positive\nA waste of time,negative\n",
        "en,zh\nGood morning.,早上好\nThank you.,谢谢\n",
        "Frage;Antwort\nWer bist du?;Ein Freund.\nWo ist es?;Im Haus.\n",
        "first_name,last_name\nann,lee\nbob,ray\n",
        "Fruit,Colour\nlime,green\nplum,blue\n",
        "utterance,Mood\n" + "".join(f"Sentence {'la ' * n}ends,M{'m' * n}\n" for n in range(20)),
        "src\ttgt\nthe cat\tdie katze\nthe dog\tder hund\n",
        "text,label\napple,fruit\nhouse,thing\n",
        "country,capital\nfrance,paris\nperu,lima\n",
        "name,hobby\nann,chess\nbob,golf\n",
        "en,fr\ndog,chien\nit,il\ncat,chat\nhouse,maison\n",
        "german,english\nhund,dog\nhaus,house\n",
        "word,translation\ndog,Hund\nhouse,Haus\n",
    ],
)
def test_text_under_a_header_needs_no_keyword(write, text):
    path = write(text)
    assert content(path) == pd.read_csv(path, sep=None, engine="python").to_dict("list")


@pytest.mark.parametrize(
    "text", ["1,2,3\n4,5,6\n", "0,1\n1,0\n2,1\n", "0 1\n0 2\n", "0\n3\n1\n", "Ray,4\nLee,NA\n"]
)
def test_numbers_without_a_header_need_no_keyword(write, text):
    assert len(Table(write(text))) == text.count("\n")


@pytest.mark.parametrize(
    "lines",
    [
        ["text", "the cat sat", "on the mat"],
        ["label", "cat", "dog", "cat"],
        ["word", "apple", "house"],
        ["Name", "Alice", "Bob"],
        ["Product Name", "Red Shoes", "Blue Hat"],
        ["city", "Paris", "Lima"],
    ],
)
def test_one_column_under_a_header_needs_no_keyword(write, lines):
    assert content(write("\n".join(lines))) == {lines[0]: lines[1:]}


@pytest.mark.parametrize(
    "text",
    ["text\ntitle\nfigure\ntext\n", "label,3\napple,7\nhouse,1\n", "text,a\nlist,a\ntext,b\n"],
)
def test_a_first_value_may_be_a_usual_name(write, text):
    assert content(write(text))["column_0"] == [row.split(",")[0] for row in text.split()]


@pytest.mark.parametrize("first", ["Hello.,Bonjour.", "Thank you,Merci", "mixed,Not bad"])
def test_a_short_first_sentence_is_not_taken_for_names(write, first):
    rows = [f"I see {n} of them.,J'en vois {n}." for n in range(30)]
    path = write("\n".join([first, *rows]))
    with pytest.raises(ValueError, match="could be names or data"):
        Table(path)


@pytest.mark.parametrize("rows", [[["a", "b"], ["c", "d"]], [["a.jpg", 1], ["b.jpg", 0]]])
def test_the_default_names_of_pandas_above_text_are_names(write, rows):
    frame = pd.DataFrame(rows)
    assert content(write(frame.to_csv(index=False))) == frame.rename(columns=str).to_dict("list")


def test_names_that_are_asked_for_or_in_another_file_settle_the_header(write):
    path = write("apple,red\nlime,green\n")
    assert content(path, columns=["red"]) == {"red": ["green"]}
    assert content(path, columns=["column_1"]) == {"column_1": ["red", "green"]}
    first = write("apple,red\nLime,Green\nPlum,Blue\n", "first.csv")
    assert content([first, path])["apple"] == ["Lime", "Plum", "lime"]


def test_two_separators_that_both_fit(write):
    found = readings(write("a.jpg,cat|dog\nb.jpg,cow|hen\n"), "divides evenly", header=None)
    assert [each["column_1"] for each in found] == [["dog", "hen"], ["cat|dog", "cow|hen"]]


@pytest.mark.parametrize("boxes", [[1, 1, 1], [2, 2, 2], [1, 3, 0], [1] * 30 + [2]])
def test_a_path_with_boxes_is_not_cut_at_their_commas(write, boxes):
    lines = [f"img/{n}.jpg" + " 10,20,30,40,1" * count for n, count in enumerate(boxes)]
    assert content(write("\n".join(lines), "train.txt")) == {"text": lines}


def test_lines_that_divide_by_double_colons(write):
    lines, table = readings(write("1::1193::5\n1::661::3\n", "ratings.dat"), "divides evenly")
    assert (lines["text"][0], table["column_1"]) == ("1::1193::5", [1193, 661])
    assert len(Table(write("std::vector\nstd::map\n", "names.txt"))) == 2


def test_quotes_that_pair_up_across_lines(write):
    path = write('id,text\n1,"he began\n2,and went on\n3,and ended"\n4,done\n')
    found = readings(path, "line 2.*4 rows.*2 rows")
    assert [each["id"] for each in found] == [[1, 2, 3, 4], [1, 4]]


@pytest.mark.parametrize(
    ("cells", "sep", "values"),
    [
        (["5", "1,234"], ",", [[5, 1234], [5, 1.234]]),
        (["5", "1,234"], ";", [[5, 1.234], [5, 1234]]),
        (["5", "1.234"], ";", [[5, 1.234], [5, 1234]]),
        (["5", "3,17"], "\t", [[5, 3.17], ["5", "3,17"]]),
        (["5", "3,17"], ",", [["5", "3,17"], [5, 3.17]]),
        (["5", "1 300,75"], ",", [["5", "1 300,75"], [5, 1300.75]]),
        (["5", "1\xa0300"], ";", [["5", "1\xa0300"], [5, 1300]]),
    ],
)
def test_marks_in_numbers_that_the_file_does_not_settle(write, cells, sep, values):
    assert [each["v"] for each in readings(column(write, cells, sep), "line 3")] == values


@pytest.mark.parametrize("space", [" ", "\xa0", "\u202f"])
def test_digits_grouped_by_spaces(write, space):
    path = write("prix;n\n1 300,75;950\n12,5;1 200\n-2 000 000,1;3\n".replace(" ", space))
    expected = {"prix": [1300.75, 12.5, -2000000.1], "n": [950, 1200, 3]}
    assert content(path) == content(path, dtype="float64") == expected
    with pytest.raises(ValueError, match=r"line 2.*thousands=' '"):
        content(path, decimal=",")
    assert content(path, decimal=",", thousands=" ") == expected


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('v,x\n"1,234",0.5\n7,1.25\n', [1234, 7]),
        ("v;x\n1.234;0.5\n7;2.5\n", [1.234, 7]),
        ("v\tx\n3,17\t2,05\n7\t1,5\n", [3.17, 7]),
        ("v\tx\n3,17\ta\n1,4,7\tb\n27\tc\n", ["3,17", "1,4,7", "27"]),
    ],
)
def test_other_cells_settle_a_comma(write, text, values):
    assert content(write(text))["v"] == values


@pytest.mark.parametrize("word", ["#DIV/0!", "?", "kg", "True"])
@pytest.mark.parametrize("block", [64, 1 << 20])
def test_numbers_with_one_word(write, monkeypatch, word, block):
    shrink(monkeypatch, block_bytes=block)
    cells = ["1.5"] * 40 + [word]
    text, missing, shorter = readings(column(write, cells), "line 42: column 'v' holds")
    assert (text["v"], missing["v"], shorter["v"]) == (cells, [1.5] * 40 + [None], [1.5] * 40)


def test_a_sign_for_most_values_is_still_a_gap(write):
    assert readings(column(write, ["3", "?", "?", "?"]), "line 3")[1]["v"] == [3, None, None, None]


def test_many_different_words_make_a_column_text(write):
    cells = ["113803", "A/5 21171", "PC 17599", "373450", "330877", "STON/O2", "17463", "PP 9549"]
    assert content(column(write, [*cells, "349909"]))["v"] == [*cells, "349909"]


def test_a_word_in_a_column_that_is_not_read_is_no_obstacle(write):
    path = column(write, ["1", "2", "?"])
    assert sorted(row["id"] for row in PreloadedDataset(path, columns=["id"])) == [0, 1, 2]
    assert content(path, dtype={"v": "category"})["v"] == ["1", "2", "?"]


@pytest.mark.parametrize("second", ["s,kg", "start,before", ",kg"])
def test_a_row_of_units_or_further_names(write, second):
    path = write(f"time,mass\n{second}\n1,2.5\n2,3.5\n")
    with pytest.raises(ValueError, match=r"line 2.*skiprows=2, header=None, names=\['time', 'mass"):
        content(path)
    below = content(path, skiprows=2, header=None, names=["time", "mass"])
    assert below == {"time": [1, 2], "mass": [2.5, 3.5]}


@pytest.mark.parametrize(
    "last",
    ["Total,60,6.5", "Total,60,", "Total:,1,1", "Grand total,7,7", "Average,20,2.17", ",60,6.5"],
)
@pytest.mark.parametrize("below", ["", ",,\n\n,,\n"])
def test_a_row_of_totals(write, last, below):
    path = write(f"shop,sold,tax\na,10,1.5\nb,20,2\nc,30,3\n{last}\n{below}")
    kept, left_out = readings(path, "line 5.*totals")
    assert len(kept["sold"]) == 4
    assert left_out == {"shop": ["a", "b", "c"], "sold": [10, 20, 30], "tax": [1.5, 2, 3]}


@pytest.mark.parametrize("last", ["Total,20,1", "Total Energies,35,0", "sum,4,1", ",25,0"])
def test_a_last_row_that_sums_nothing_is_a_sample(write, last):
    assert len(Table(write(f"firm,sales,listed\nShell,10,1\nBP,30,0\nEni,20,0\n{last}\n"))) == 4


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("above", [[], ["0.5"] * 40, ["7"] * 40])
def test_a_long_integer_among_floats(write, monkeypatch, quote, above):
    shrink(monkeypatch, block_bytes=64)
    path = column(write, [quote + cell + quote for cell in [*above, str(2**53 + 1), *above, "5.0"]])
    with pytest.raises(ValueError, match=f"line {len(above) + 2}.*would round"):
        content(path)
    assert content(path, dtype={"v": "float64"})["v"][len(above)] == 2.0**53
    assert content(column(write, [*above, str(2**53), "1e300"]))["v"][-2:] == [2**53, 1e300]


def test_a_long_integer_among_floats_in_json(write):
    path = write(json.dumps([{"v": 2**53 + 1}, {"v": 0.5}]), "a.json")
    assert [each["v"] for each in readings(path, "round")] == [[2**53, 0.5], [2**53 + 1, 0.5]]


def test_a_json_object_that_could_be_rows_or_wrap_them(write):
    path = write(json.dumps({"items": {"a": {"n": 1}, "b": {"n": 2}}}), "a.json")
    assert [each["key"] for each in readings(path, "keys 'items'")] == [["items"], ["a", "b"]]


WESTERN = [
    "café \u2013 5€",
    "Größe für Müller",
    "Elle a été créée à Paris, ça coûte 3 £ l\u2019unité, sœur",
    "São João, informações, é só",
    "¿Año? ¡Sí! Nº 1, 2ª",
    "Søren på Ærø, hyvää päivää",
    "così è più, non lo è",
    "Øystein Høiland, miljø, træ, Søen, europæisk, å være",
    "3ème fête, vis-à-vis, naïve, Ève, bœuf, ciência, você, maçã, cãibra, història, 5 cm³",
    "für Größe Müller schön Bär Köln Tür Öl über spät Škoda",
    "Guðrún og Þórður fóru með bílnum til Mývatns, það var gaman",
    "Góðan morgun, hvussu hevur tú tað í Føroyum",
    "Hvað segir þú? Góðan daginn",
    "été;1\r\nà",
    "20 °C, 5 m², 3 µg, ±2, ½ cup, “Brand®” © 2020…",
]


@pytest.mark.parametrize("text", WESTERN)
def test_western_text_from_excel_needs_no_keyword(write, text):
    rows = "name;n\r\n" + "plain;1\r\n" * 10_000 + f"{text};2\r\n;\r\n;\r\n"
    assert content(write(rows.encode("cp1252")))["name"][-1] == text.split("\n")[-1]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("привет мир", "cp1251"),
        ("да", "cp1251"),
        ("ж", "koi8-r"),
        ("καλημέρα", "cp1253"),
        ("Łódź była piękna", "cp1250"),
        ("Dvořák měl žízeň", "cp1250"),
        ("Ayşe yağmur", "cp1254"),
        ("García Rodríguez ve Erdoğan ile Şahin", "cp1254"),
        ("piešķirt ķirši", "cp1257"),
        ("Đorđe između Pécs", "cp1250"),
        ("日本語", "shift-jis"),
        ("男", "gbk"),
        ("한국", "cp949"),
        ("café für", "mac-roman"),
        ("café schön", "cp850"),
    ],
)
@pytest.mark.parametrize("form", ["name,n\n{},1\n", "{},n\nx,1\n"])
def test_other_encodings_are_never_read_as_western(write, text, encoding, form):
    path = write(form.format(text).encode(encoding))
    with pytest.raises(ValueError, match="encoding="):
        content(path)
    assert text in str(content(path, encoding=encoding))


STRAYS = {
    "cp1251": ["и", "Class А", "да"],  # noqa: RUF001
    "cp1253": ["α", "TNF-α", "β-blocker", "5 μg"],  # noqa: RUF001
    "cp1254": ["Ayşe", "Erdoğan", "Yılmaz"],  # noqa: RUF001
    "cp1250": [
        *("Paweł", "Gdańsk", "się", "są", "być", "coś", "że", "Łukasz", "Petrović", "Győr"),
        *("Kučera", "Kovač", "čas", "Dvořák", "Jiří", "Ondřej", "Plzeň", "Věra", "Bacău"),
    ],
}


@pytest.mark.parametrize("above", ["plain", "“quoted” \u2013 text"])
@pytest.mark.parametrize(("encoding", "word"), [(e, w) for e in STRAYS for w in STRAYS[e]])
def test_one_stray_foreign_word_is_not_read_as_western(write, above, encoding, word):
    path = write(("name,n\n" + f"{above},1\n" * 2000 + f"{word},2\n").encode(encoding))
    with pytest.raises(ValueError, match=r"line 2002.*encoding="):
        content(path)
    assert content(path, encoding=encoding)["name"][-1] == word


def test_letters_that_both_encodings_have_do_not_hide_one_that_differs(write):
    path = write(("name,n\n" + "Müller,1\n" * 500 + "Wałęsa,2\n").encode("cp1250"))
    with pytest.raises(ValueError, match=r"encoding='cp1250'\) for 'Wałęsa"):
        content(path)


def test_the_refusal_shows_the_text_in_a_likely_encoding(write):
    with pytest.raises(ValueError, match=r"encoding='cp1251'\) for 'привет"):
        content(write("\n".join(["text,label", "привет,1", "мир,0"]).encode("cp1251")))
