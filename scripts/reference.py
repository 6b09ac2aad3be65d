"""Rewrite the tables in docs/ that come from the code and the data."""

import ast
import inspect
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from guarded_vllm.cli.parameters import shown_default
from guarded_vllm.diagnosis.catalogue import shipped_signatures
from guarded_vllm.launch.change import Change
from guarded_vllm.launch.conditions import Condition
from guarded_vllm.launch.evaluation import holds
from guarded_vllm.launch.facts import facts
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.options import Options
from guarded_vllm.launch.profiles import SHIPPED, load_profile, read_file
from guarded_vllm.launch.vocabulary import NEWEST
from guarded_vllm.recovery.known_faults import KnownFault
from guarded_vllm.recovery.prevention import is_prevented_unasked
from guarded_vllm.recovery.remedies import RemedyBook
from guarded_vllm.reporting.metrics import PREFIX, exposition
from guarded_vllm.state.schemas import Incident, RemedyInForce, Status

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heading: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [heading, ("---",) * len(heading), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def linked(name: str, source: str) -> str:
    return f"[`{name}`]({source})" if source else f"`{name}`"


def names(each: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(each))


def flag(name: str, value: object) -> str:
    spelt = {None: f"no `--{name}`", True: f"`--{name}`", False: f"`--{name}` off"}
    return spelt[value] if value is None or isinstance(value, bool) else f"`--{name} {value}`"


def expectation(name: str, expected: object) -> str:
    match expected:
        case None:
            return f"no `{name}`"
        case {"matches": ".+"} | True:
            return f"`{name}`"
        case False:
            return f"`{name}` off"
        case {"matches": pattern}:
            return f"`{name}` like `{pattern}`"
        case list():
            return f"`{name}` " + " or ".join(f"`{each}`" for each in expected)
    return f"`{name}` `{expected}`"


def in_words(condition: Condition) -> str:
    expected = {
        **{name: value for name, value in condition.card or () if value is not None},
        **({"devices": condition.devices} if condition.devices else {}),
        **({"driver": condition.driver} if condition.driver else {}),
        **{name.replace("_", " "): value for name, value in condition.figures.items()},
        **condition.model,
        **{f"draft.{name}": value for name, value in condition.draft.items()},
        **{f"--{name}": value for name, value in condition.args.items()},
        **condition.env,
    }
    parts = [
        *condition.platforms,
        condition.versions and f"vLLM `{condition.versions}`",
        *(name.replace("-", " ") for name in condition.traits),
        *(expectation(*each) for each in expected.items()),
        condition.any_of and "(" + " or ".join(map(in_words, condition.any_of)) + ")",
        *(f"not ({in_words(each)})" for each in condition.none_of),
    ]
    return ", ".join(filter(None, parts))


def described(change: Change, otherwise: str = "") -> str:
    settings = [
        *(f"`{name}={value}`" for name, value in change.env.items()),
        *(flag(*each) for each in change.args.items()),
    ]
    scope = ", ".join(
        filter(None, [in_words(change.when), *change.platforms, change.versions and f"`{change.versions}`"])
    )
    return " ".join(filter(None, [", ".join(settings) or otherwise, scope and f"({scope})"]))


def options() -> str:
    rows = []
    for name, field in Options.model_fields.items():
        option, default = name.replace("_", "-"), "" if field.default in (None, ()) else shown_default(name)
        rows.append(
            (
                f"`--{option} {field.title}`" if field.title else f"`--[no-]{option}`",
                default,
                field.description,
            )
        )
    return table(("Option", "Default", "Meaning"), rows)


def profiles() -> str:
    files = {path.stem: read_file(path) for path in sorted(SHIPPED.iterdir(), key=lambda path: path.stem)}
    rows = (
        (f"`{name}`", file.description, "; ".join(map(described, file.settings)))
        for name, file in files.items()
    )
    return table(("Profile", "For", "Its own settings"), rows)


def signatures() -> str:
    rows = (
        (
            f"`{each.category}`",
            linked(each.name, each.source),
            each.explanation,
            each.advice,
            names([*each.names, *each.remedies]),
        )
        for each in sorted(shipped_signatures(), key=lambda each: each.category)
    )
    return table(("Category", "Signature", "Meaning", "Advice", "Tried first"), rows)


def ladders() -> str:
    book = RemedyBook()
    return table(
        ("Category", "Remedies, in order"),
        ((f"`{each}`", names(book.ladder(each))) for each in book.categories),
    )


def remedies() -> str:
    rows = []
    for each in RemedyBook().values():
        changes = [
            described(each, f"`--{each.sets}`" if each.sets else names(each.includes)),
            *map(described, each.changes),
        ]
        marks = "".join(
            mark for mark, holds in (("; **costly**", each.costly), ("; **visible**", each.visible)) if holds
        )
        loses = each.loses_compile_cache
        cache = (
            f"lost with {in_words(loses)}" if isinstance(loses, Condition) else "lost" if loses else "kept"
        )
        cache = "as its parts" if each.includes else cache
        settings = "; ".join(filter(None, changes))
        rows.append((linked(each.name, each.source), each.reason, settings, each.cost + marks, cache))
    return table(("Remedy", "What it does", "Changes", "Cost", "Compile cache"), rows)


def cards_of(fault: KnownFault, cards: dict[str, Launch]) -> list[str]:
    """Return the cards on which some launch could meet it."""

    def could_hold(condition: Condition, launch: Launch) -> bool:
        own = Condition.model_construct(platforms=condition.platforms, card=condition.card)
        alternatives = [could_hold(each, launch) for each in condition.any_of]
        return bool(holds(own, launch)) and any(alternatives or [True])

    return [name for name, launch in cards.items() if could_hold(fault.when, launch)]


def fault_row(fault: KnownFault, book: RemedyBook) -> tuple[str, ...]:
    remedy = book.get(fault.remedy)
    cure = ""
    if remedy:
        changes = "; ".join(described(each) for each in (remedy, *remedy.changes) if each.args or each.env)
        cure = f"{changes} (cost: {remedy.cost})."
    response = "refuses" if fault.refused else "prevents" if is_prevented_unasked(fault, book) else "warns"
    advice = re.sub(r"\$\w+", "N", fault.advice)
    return (
        linked(fault.name, fault.source),
        in_words(fault.when),
        fault.harm,
        f"{cure} {advice}".strip(),
        fault.evidence,
        response,
    )


def faults() -> str:
    book = RemedyBook()
    profiles = {"A100": "a100", "H20, H100 and H200": "h20", "L20": "l20", "Intel Arc": "xpu-b70"}
    cards = {
        name: Launch(NEWEST, (each := load_profile(key)).platform, card=each.card)
        for name, key in profiles.items()
    }
    sections: dict[str, list[tuple[str, ...]]] = {
        name: [] for name in (*cards, "Any NVIDIA card", "Any card", "Other cards")
    }
    for fault in book.faults.values():
        affected = cards_of(fault, cards)
        broad = {3: ["Any NVIDIA card"], 4: ["Any card"]}.get(len(affected))
        for name in broad or affected or ["Other cards"]:
            sections[name].append(fault_row(fault, book))
    heading = ("Fault", "When", "Harm", "Cure", "Evidence", "The guard")
    return "\n".join(f"### {name}\n\n{table(heading, rows)}" for name, rows in sections.items())


def traits() -> str:
    return table(
        ("Trait", "Meaning"),
        ((linked(name, each.source), each.reason) for name, each in facts().traits.items()),
    )


def metrics() -> str:
    example = Status("", remedies=(RemedyInForce("any"),), known_faults={"any": "warned"})
    rows = []
    for each in text_string_to_metric_families(exposition(example).decode()):
        name = each.name.removeprefix(PREFIX) + ("_total" if each.type == "counter" else "")
        rows.append((f"`{name}`", names(each.samples[0].labels), each.documentation))
    return table(("Metric", "Labels", "Meaning"), rows)


def fields(schema: type) -> str:
    """List a dataclass's fields, and explain those that have a docstring."""
    body = ast.parse(inspect.getsource(schema)).body[0].body
    meanings = {
        line.target.id: after.value.value if isinstance(after, ast.Expr) else ""
        for line, after in pairwise([*body, None])
        if isinstance(line, ast.AnnAssign)
    }
    plain = names(name for name, meaning in meanings.items() if not meaning)
    explained = ((f"`{name}`", meaning) for name, meaning in meanings.items() if meaning)
    return f"It has {plain}, and these:\n\n{table(('Field', 'Meaning'), explained)}"


def status() -> str:
    return fields(Status)


def incident() -> str:
    return fields(Incident)


def rewritten(page: str) -> str:
    writers = (options, profiles, signatures, ladders, remedies, traits, faults, metrics, status, incident)
    tables = {each.__name__: each for each in writers}
    return GENERATED.sub(lambda found: found[1] + tables[found[2]]() + found[3], page)


if __name__ == "__main__":
    for file in DOCS.glob("*.md"):
        file.write_text(rewritten(file.read_text()))
