"""End TLS with the user's --ssl-* files, as uvicorn would have."""

import os
import ssl
from contextlib import suppress
from typing import NamedTuple

from guarded_vllm.launch.launch import Launch


class Tls(NamedTuple):
    certificate: str
    key: str | None
    authorities: str | None
    verify_mode: int
    ciphers: str | None
    refresh: bool

    @classmethod
    def of(cls, launch: Launch) -> "Tls | None":
        certificate, key, authorities, ciphers = (
            launch.text(f"ssl-{name}") for name in ("certfile", "keyfile", "ca-certs", "ciphers")
        )
        verify_mode = launch.number("ssl-cert-reqs") or 0
        refresh = launch.flags.get("enable-ssl-refresh") is True
        return (
            cls(certificate or "", key, authorities, verify_mode, ciphers, refresh)
            if certificate or key
            else None
        )

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.VerifyMode(self.verify_mode)
        if self.ciphers:
            context.set_ciphers(self.ciphers)
        self.load_into(context)
        return context

    def refreshed(self, context: ssl.SSLContext, last_change: float) -> float:
        """Load the files again if they changed since. Half of a new pair is left for the next call."""
        with suppress(OSError):
            files = filter(None, (self.certificate, self.key, self.authorities))
            if (change := max(os.stat(file).st_ctime for file in files)) != last_change:  # noqa: PTH116
                self.context()
                self.load_into(context)
                return change
        return last_change

    def load_into(self, context: ssl.SSLContext) -> None:
        context.load_cert_chain(self.certificate, self.key, password="")  # Never prompt.
        if self.authorities:
            context.load_verify_locations(self.authorities)


def context_for_peers(own: Tls | None) -> ssl.SSLContext:
    """Replicas share a certificate or an authority. The certificate names the service, and no replica."""
    if not own:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(own.certificate)
    own.load_into(context)
    return context
