"""Reads a time series from a CSV file as spreadsheets save it, for forecaster.py. What is ambiguous is an error."""

import codecs
import collections
import csv
import io
import re
import unicodedata
import warnings
from pathlib import Path

import pandas as pd

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
NUMBER = r"[-+]?[\d.,' ]*\d[.,]?(?:[eE][-+]?\d+)?"


def _rows(path: Path) -> tuple[dict[int, list[str]], str]:
    """The rows that are not empty, by line number, and the delimiter."""
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    text = unicodedata.normalize("NFKC", text).translate({0x2212: "-", 0x2019: "'", 0x1A: None})

    def split(delimiter: str) -> dict[int, list[str]]:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return {line: row for line, row in rows if any(row) and not row[0].startswith("#")}

    # A comma goes last, since it may be a decimal one.
    for delimiter in "\t;|,":
        rows = split(delimiter)
        if sum(len(row) > 1 for row in rows.values()) > len(rows) / 2:
            return rows, delimiter
    return split(";"), ""


def _cells(path: Path) -> tuple[pd.DataFrame, str]:
    """The text under the header, which is the last full row of names before the values start."""
    rows, delimiter = _rows(path)
    if len(rows) < 3:
        raise ValueError("it holds no table")
    table = pd.DataFrame(rows.values(), index=list(rows)).fillna("")
    width = collections.Counter(map(len, rows.values())).most_common(1)[0][0]
    is_value = table.apply(lambda column: column.str.fullmatch(r"[-+.]?\d[\d.,:/' eE+-]*"))
    is_name = table.apply(lambda column: column.str.contains(r"[^\W\d]")) & ~is_value
    full = table.iloc[len(table) // 2 :].ne("").mean() > 0.5
    named, has_values = is_name.loc[:, full].iloc[:, int(full.sum() > 2) :].all(axis=1), is_value.any(axis=1)
    units = ~has_values & named.shift(fill_value=False) & (~named | table.eq("").loc[:, full].any(axis=1))
    table, named = table[~units], named[~units] & has_values[~units].shift(-1, fill_value=False)
    if not named.iloc[:50].any():
        raise ValueError(f"no row of {width} column names was found above the values. Add one")
    header = named.idxmax()
    names, body = table.loc[header], table.loc[header + 1 :]
    body = body[body.ne(names).any(axis=1)]  # a header may be repeated on each page
    unnamed = body.loc[:, names.eq("") & (names.index > 0)].ne("").any(axis=1)
    if unnamed.any():
        raise ValueError(f"line {unnamed.idxmax()} has more cells than the header. Quote numbers with a decimal comma")
    kept = names.ne("") & body.ne("").any() | (names.index == 0) & body.ne("").any()
    if names[kept].duplicated().any():
        raise ValueError(f"two columns are called {names[kept][names[kept].duplicated()].iloc[0]!r}. Rename one")
    return body.loc[:, kept].set_axis(names[kept], axis=1), delimiter


def _decimal_mark(numbers: pd.Series, delimiter: str) -> str:
    """A mark that is followed by other than three digits, or by another mark, shows which is which."""
    shown = {
        mark for mark in ".," if numbers.str.contains(rf"\{mark}(?!\d{{3}}(?![\deE]))[^.,]*$|^[-+]?0?\{mark}").any()
    }
    shown |= {
        mark
        for mark, other in (".,", ",.")
        if numbers.str.contains(rf"\{other}.*\{mark}|\{other}.*\{other}").any() and not shown
    }
    unsure = numbers[numbers.str.contains("," if delimiter == "," else "[.,]")]
    if len(shown) > 1 or (not shown and len(unsure)):
        line = (unsure if len(unsure) else numbers).index[0]
        raise ValueError(f"the decimal mark is ambiguous, as on line {line}. Pass --decimal . or --decimal ,")
    return shown.pop() if shown else "."


def _times(column: pd.Series, order: str | None) -> pd.Series | None:
    """None if the column does not hold dates."""
    if re.search("date|time", str(column.name).lower()) and column.str.fullmatch(r"\d{5}([.,]\d+)?").all():
        days = column.str.replace(",", ".").astype(float)  # a spreadsheet's own count
        return pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("s")
    if (
        column.str.contains(
            r"\d[-/.]\d+[-/.]\d|\d{4}[-/]\d\d$|^[12]\d{3}[01]\d[0-3]\d$|\d.*[A-Za-z]{3}.*\d|[A-Za-z]{3}.*\d{4}"
        ).mean()
        < 0.5
    ):
        return None
    readings = {}
    for name in [order] if order else ["ymd"] if column.str.match(r"\d{4}").all() else ["dmy", "mdy"]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options = {"dayfirst": name == "dmy", "yearfirst": name == "ymd", "utc": True}
            times = pd.to_datetime(column, format="mixed", errors="coerce", **options)
        first = pd.to_numeric(
            column.str.extract(r"^(\d\d?)[-/.]\d")[0]
        )  # pandas swaps a day and a month that do not fit
        readings[name] = times.where(
            first.isna() | (name == "ymd") | first.eq(times.dt.day if name == "dmy" else times.dt.month)
        )
    best = min(readings.values(), key=lambda times: times.isna().sum())
    if best.isna().any():
        line = best.isna().idxmax()
        raise ValueError(f"line {line} has {column[line]!r} where a date should be. Mend or remove that line")
    for other in readings.values():
        if other.notna().all() and other.ne(best).any():
            line = other.ne(best).idxmax()
            raise ValueError(f"the date {column[line]!r} on line {line} is ambiguous. Pass --dates dmy or --dates mdy")
    return best


def _in_order(table: pd.DataFrame, times: pd.Series) -> pd.DataFrame:
    """By time, with a row of missing values wherever a regular series has a gap."""
    if times.duplicated().any():
        line = times.duplicated().idxmax()
        raise ValueError(f"line {line} repeats the time {times[line]:%Y-%m-%d %H:%M}. Keep one row for each")
    table = table.set_axis(pd.DatetimeIndex(times)).sort_index()
    gaps = table.index.to_series().diff().dropna()
    step = gaps.mode()[0]
    regular = (gaps % step == pd.Timedelta(0)).all() and gaps.sum() / step < 2 * len(table)
    return table.asfreq(step) if regular else table


def read_series(path: Path, decimal: str | None = None, dates: str | None = None) -> pd.DataFrame:
    """Numbers as floats, NaN where missing, and other columns as text. The index is the time, if it has one."""
    cells, delimiter = _cells(path)
    times = None
    for name in cells:
        if (times := _times(cells[name], dates)) is not None:
            cells = cells.drop(columns=name)
            break
    table = cells.mask(cells.apply(lambda column: column.str.lower().isin(MISSING)))
    table = table.replace([r"^\(([\d.,]+)\)$", r"^([\d.,]+)-$"], r"-\1", regex=True)  # as accountants write negatives
    numeric = [name for name in table if table[name].dropna().str.fullmatch(NUMBER).mean() > 0.5]
    if not numeric:
        raise ValueError(f"none of its columns {list(table)} holds plain numbers. Remove any units from the cells")
    decimal = decimal or _decimal_mark(pd.concat([table[name].dropna() for name in numeric]), delimiter)
    for name in numeric:
        plain = table[name].str.replace(rf"[' {re.escape(',.'.replace(decimal, ''))}](?=\d{{3}})", "", regex=True)
        values = pd.to_numeric(plain.str.replace(decimal, "."), errors="coerce")
        if (wrong := values.isna() & table[name].notna()).any():
            raise ValueError(
                f"line {wrong.idxmax()} has {table[name][wrong.idxmax()]!r} where {name} should be a number"
            )
        table[name] = values.astype(float)
    calendar = [name for name in numeric if name.lower() in ("year", "month", "day", "hour", "minute")]
    if times is None and {"year", "month", "day"} <= set(map(str.lower, calendar)):
        times, table = pd.to_datetime(table[calendar], errors="coerce"), table.drop(columns=calendar)
        if times.isna().any():
            raise ValueError(f"line {times.isna().idxmax()} has no valid year, month and day")
    counters = [
        name
        for name in table
        if name in numeric and table[name].diff().iloc[1:].abs().eq(1).all() and table[name].is_unique
    ]
    table = table.drop(columns=counters)
    return table.reset_index(drop=True) if times is None else _in_order(table, times)
