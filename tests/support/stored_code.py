"""The functions whose results release f174433 cached. Its entries hold a digest of this code."""


def squared(row):
    return row, row * row


def text(row):
    return {"id": row, "text": "ab" * (row % 5)}


def repeated(row):
    return [row] * (row % 3)


def fragile(row):
    return 60 // (row % 5)


def doubled(rows):
    return {"twice": [2 * row for row in rows]}


def size(row):
    return len(row["bytes"]), row["label"]


def made():
    return ({"id": n} for n in range(11))


def closing_over(held):
    return lambda row: (row, len(held))
