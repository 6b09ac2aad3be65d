"""Strip a log line of colours, JSON, and the prefixes of vLLM and of log collectors."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

LONGEST = 6000

# The escape character also arrives spelt out, replaced or lost.
_PASTED_COLOUR = re.compile(r"(?:\x1b|\ufffd|␛|\^\[|#033|\\x1b|\\u001b|\\033)?\[\d{1,2}(?:;\d{1,3}){0,4}m")
_ESCAPE = re.compile(r"\x1b\[[\d;?]{0,20}[A-Za-z]")
_LEVELS = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
_TIME = r"(?:\d{4}-)?\d\d-\d\d \d\d:\d\d:\d\d(?:[.,]\d+)?"
_RECORD = re.compile(rf"({_LEVELS}) +(?:(?:{_TIME}|\.\.\.) +)?\[?([\w/.-]+\.py)(?::\d+\[?\]|\]|:\d+(?= )) ?")
# Reports often drop the pid, which leaves only vLLM's own names to go by.
_PROCESS = re.compile(
    r"\((?=EngineCore|APIServer|Worker|[^()]{1,80} pid=)"
    r"([A-Za-z][\w-]{0,60})(?:(?: [\w=]{1,12})? pid=[\w.…]{1,12}(?:, ip=[\w.:]{1,45})?)?\) ?"
)
# Most lines have just this form and need no repair, so they are read with one match.
_USUAL = re.compile(
    rf"\(([A-Za-z]\w{{0,60}}) pid=\d{{1,12}}\) ({_LEVELS}) \d\d-\d\d [\d:]{{8}} \[([\w/]+\.py):\d+\] "
    r"((?:[^\x1b\xa0&\[]++|\[(?!\d))*+)"
)
_COLLECTORS = (
    rf"(?:{_LEVELS}|DEFAULT) +(?=\d{{4}}-\d\d-\d\dT)|\[resource\.labels[^]]{{1,200}}\] ?",  # Google Cloud
    r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,:+Z-]*+\]?\s++(?:std(?:out|err) [FP] )?",  # docker -t, CRI
    r"[A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d[\d.]*+ ",  # journalctl
    r"(?:[\w.-]{1,64} )?[\w.@-]{1,64}\[\d+\]: ?",  # its host and unit
    r"[\w.-]{0,64} *+[|+] ",  # Compose, exception groups
    r"\[(?:pod/[^]]{1,200}|rank\d+|Stage-\d+)\]:? ?",  # kubectl --prefix, torch
    r"[>│] ",
)
_COLLECTOR = re.compile(f"(?:{'|'.join(_COLLECTORS)}){{0,8}}")
_LIVE_PREFIX = re.compile(
    r"(?:\[(?:rank\d+|Stage-\d+)\]:? *| *+[|+] |\[?\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[\d.,]*+\]? )*+"
)
_OTHER_LEVEL = re.compile(
    rf"(?:- (?:[\w.]+ - )?)?\[?({_LEVELS})\b\]?:? *+(?:- )?|\[?([IW])\d{{3,4}} \d\d:|\S*: \w*(Warning): "
)


class Line(NamedTuple):
    text: str
    process: str = ""
    level: str = ""
    source: str = ""
    """The file that logged it. It is empty for prints, raw tracebacks and native code."""


def unwrapped(raw: bytes, *, pasted: bool) -> Iterator[Line]:
    """A physical line may hold several: a progress bar's updates, or a JSON record's traceback.

    Only a `pasted` log has been through collectors and web pages, whose damage is repaired here.
    """
    text = raw.decode("utf-8-sig", errors="replace")
    if (brace := text.find('{"', 0, 200)) >= 0 and (record := _json_object(text[brace:])):
        inner = (record.get("log") or record.get("MESSAGE") or record.get("textPayload")) if pasted else None
        if isinstance(inner, str):
            return unwrapped(inner.encode(errors="replace"), pasted=True)
        if isinstance(inner, list):  # journalctl gives a line with colours as its bytes.
            return unwrapped(
                bytes(each for each in inner if type(each) is int and 0 <= each < 256), pasted=True
            )
        if "levelname" in record:
            return _record_lines(record)
    return (_parsed(part[:LONGEST], pasted) for part in text.split("\r") if part)


def _json_object(text: str) -> dict[str, object]:
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _record_lines(record: dict[str, object]) -> Iterator[Line]:
    process = str(record.get("vllm_process_name") or record.get("processName") or "")
    source = str(record.get("filename") or record.get("fileinfo") or "json")
    for key in ("message", "exc_info"):
        for text in str(record.get(key) or "").splitlines():
            yield Line(text[:LONGEST].strip(), process, str(record["levelname"]), source)


def _parsed(text: str, pasted: bool) -> Line:
    if usual := _USUAL.fullmatch(text):
        return Line(usual[4].strip(), *usual.group(1, 2, 3))
    text = _ESCAPE.sub("", text)
    if pasted:
        import html  # Its tables take half a megabyte, and a running guard reads no pasted log.

        text = html.unescape(_PASTED_COLOUR.sub("", text).replace("\xa0", " "))
    record = _RECORD.search(text, 0, 400)
    processes = list(_PROCESS.finditer(text, 0, record.start() if record else 300))
    process = processes[-1][1] if processes else ""
    if record:
        return Line(text[record.end() :].strip(), process, record[1], record[2])
    prefix = _COLLECTOR if pasted else _LIVE_PREFIX
    text = prefix.sub("", text[processes[-1].end() if processes else 0 :].lstrip(), count=1).strip()
    if other := _OTHER_LEVEL.match(text):
        return Line(text[other.end() :] if other[1] else text, process, other[1] or "WARNING")
    return Line(text, process)
