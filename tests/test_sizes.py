import numpy as np
import pytest

from moejax import MoejaxError
from moejax.sizes import parse_size


@pytest.mark.parametrize(
    ("size", "want"),
    [("12GB", 12 * 10**9), (" 7.5 gib ", 15 << 29), ("40G", 4 * 10**10), ("8.2GB", 8_200_000_000), (".5MB", 500_000),
     ("123456", 123456), ("90B", 90), (12e9, 12 * 10**9), (np.int64(77), 77)],
)  # fmt: skip
def test_sizes_as_people_write_them(size, want):
    assert parse_size("size", size) == want


@pytest.mark.parametrize("size", ["12", "7.5", "7,5GB", "", "GB", "-1GB", "0MB", "1e99", True, 0, np.nan, np.inf, [5]])
def test_what_is_no_size(size):
    with pytest.raises(MoejaxError, match="size is a size such as 500MB"):
        parse_size("size", size)
