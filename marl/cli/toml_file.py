"""TOML files as people save them."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from marl.errors import SettingsError
from marl.limits import MAX_CONFIG_BYTES

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MISTAKES = {
    r"^\s*```": "remove the Markdown fence",
    r"[\u2018\u2019\u201c\u201d]": 'use straight quotes (")',
    r"[\u00a0\u2000-\u200d\u202f\u3000\ufeff]": "the line has an invisible character; retype it",
    r'"[^"]*\\': "in double quotes, \\ is an escape; use single quotes or /",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true or false in lower case",
    r"=\s*-?\d+([,' ]\d+)+\s*(#.*)?$": "write numbers like 1_000_000 or 0.5, lists like [8, 8]",
    r"^\s*[\w-]+\s*:": "TOML has key = value, not key: value",
}


def read_toml(path: Path) -> dict[str, Any]:
    text = _decode(_read(path)).replace("\r\n", "\n").replace("\r", "\n")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise SettingsError("its lists or tables are nested too deeply") from None
    except ValueError as error:
        raise SettingsError(_explain(error, text)) from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise SettingsError(f"a config file can have at most {MAX_CONFIG_BYTES:,} bytes")
    return data


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingsError(
            f"line {line} is not {encoding.upper()} text; save the file as UTF-8"
        ) from None


def _explain(error: ValueError, text: str) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    line = line[:200]
    advice = next((fix for mistake, fix in _MISTAKES.items() if re.search(mistake, line)), None)
    bare = re.fullmatch(r"\s*([\w.-]+)\s*=\s*([^\s\"'\[{#][^\"#]*?)\s*(#.*)?", line)
    if "Cannot overwrite" in str(error) or "twice" in str(error):
        advice = "it is set twice"
    elif advice is None and bare:
        advice = f'put the value in quotes: {bare[1]} = "{bare[2]}"'
    return f"not valid TOML: {error}: {line.strip()!r}{f'; {advice}' if advice else ''}"
