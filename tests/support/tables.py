import re


def numbers_in(capsys):
    """Of each printed line that has any. The lines stay in the test's output."""
    print(printed := capsys.readouterr().out)
    rows = (re.findall(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?", line) for line in printed.splitlines())
    return [list(map(float, row)) for row in rows if row]
