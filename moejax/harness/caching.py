"""lm-eval keeps answers by their requests alone, so that a second model would be given the first one's."""

from sqlitedict import SqliteDict


def use_own_table(answers: SqliteDict, name: str) -> None:
    """Points lm-eval's open database at a table of this name, in the same file."""
    SqliteDict(answers.filename, tablename=name).close()  # which creates it
    answers.tablename = name
