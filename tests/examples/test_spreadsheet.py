import numpy as np
import pytest

from tests.helpers import library

library("pandas")
from examples.spreadsheet import read_series  # noqa: E402

VALUES = [1200.5, -2.25, np.nan, np.nan, 4]


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8", **options):
        (tmp_path / "a.csv").write_bytes(text.replace("|", "\r\n").encode(encoding))
        return read_series(tmp_path / "a.csv", **options)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        'Date,T°|"2020-01-11",1200.5|2020-01-12,-2.25|2020-01-13,NA|2020-01-15,4',
        "Date;T°|11.01.2020;1.200,5|12.01.2020;-2,25|13.01.2020;|15.01.2020;4",
        'Weather 2020,,|,,|Date,T°,|1/11/2020,"1,200.5",|,,|1/12/2020,-2.25,||1/13/2020,#N/A,|1/15/2020,4,|,,',
        "sep=;|Date;T°|15 Jan 2020;4|13 Jan 2020;|12 Jan 2020;-2,25|11 Jan 2020;1 200,5",
        "No\tyear\tmonth\tday\tT°|1\t2020\t1\t11\t1200.5|2\t2020\t1\t12\t-2.25|3\t2020\t1\t13\t|4\t2020\t1\t15\t4",
        "Date,T°|,(degrees)|43841,1200.5|43842,(2.25)|43845,4",
        "T°|1200,5|-2,25|NA|NA|4",
    ],
)
def test_every_spelling_gives_the_same_series(read, text, encoding):
    table = read(text, encoding)
    assert list(table) == ["T°"]
    np.testing.assert_array_equal(table["T°"], VALUES)


@pytest.mark.parametrize(
    "text, message, options, first",
    [
        ("Date,T|01/02/2020,1|01/01/2020,7|02/01/2020,5", "'01/02/2020' on line 2.*--dates", {"dates": "dmy"}, [7, 5]),
        ("T;U|1.234;1|5.678;5|9;2", "line 2.*--decimal", {"decimal": ","}, [1234, 5678]),
    ],
)
def test_what_is_ambiguous_is_named_and_an_option_settles_it(read, text, message, options, first):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert read(text, **options)["T"].iloc[:2].tolist() == first


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "no table"),
        ("1,2|3,4|5,7", "column names"),
        ("Date,T|2020-01-01,1|2020-01-02,3|Total,4", "line 4 has 'Total'"),
        ("Date,T|2020-01-01,1|2020-01-01,3|2020-01-02,4", "line 3 repeats"),
        ("Date,T|2020-01-01,1|2020-01-02,?0.2|2020-01-03,4", r"line 3 has '\?0.2'"),
        ("Date,T|2020-01-01,1|2020-01-02,1,5|2020-01-03,4", "line 3 has more cells"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
