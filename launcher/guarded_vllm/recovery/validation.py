"""Check the remedies, signatures and known faults that options and profiles name, before anything starts."""

from collections.abc import Iterable
from typing import get_args

from guarded_vllm.datafiles import validate
from guarded_vllm.diagnosis.catalogue import shipped_signatures, user_signatures
from guarded_vllm.diagnosis.diagnosis import Category
from guarded_vllm.errors import GuardError, suggestion
from guarded_vllm.launch.resolution import Setup
from guarded_vllm.recovery.given import given_steps
from guarded_vllm.recovery.known_faults import KnownFault
from guarded_vllm.recovery.remedies import RemedyBook, Step


def checked_book(setup: Setup) -> RemedyBook:
    """A mistake in a profile must show now, and not at the first crash."""
    book = RemedyBook(setup.profile)
    book.require(setup.options.allow, "--allow")
    given_steps(setup.options, book)
    _require(setup.options.deny, [*book, *book.faults], "--deny: there is no remedy or known fault")
    signatures = user_signatures(setup.profile.entries("signatures"))
    for where, entry in setup.profile.entries("known-faults"):
        failures = [
            *get_args(Category),
            *(each.name for each in (*shipped_signatures(), *signatures.values())),
        ]
        shows_as = validate(KnownFault, entry, where).shows_as
        _require(shows_as, failures, f"{where}: shows-as: there is no category or signature")
    for where, signature in signatures.items():
        book.require((*signature.remedies, *signature.names), where)
    for name, where in book.own.items():
        try:
            book.applied(setup.launch, [Step(name)])
        except GuardError as error:
            raise GuardError(f"{where}: {error}") from None
    return book


def _require(names: Iterable[str], known: list[str], problem: str) -> None:
    for name in names:
        if name not in known:
            raise GuardError(f"{problem} named {name!r}. {suggestion(name, known)}")
