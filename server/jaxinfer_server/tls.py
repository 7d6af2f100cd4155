"""HTTPS, under vLLM's flags."""

import argparse
import asyncio
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from jaxinfer.errors import StartupError

logger = logging.getLogger(__name__)

REFRESH_SECONDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TLS")
    group.add_argument("--ssl-certfile", metavar="PEM", help="the server's certificate chain")
    group.add_argument("--ssl-keyfile", metavar="PEM", help="its key, if that file lacks it")
    group.add_argument("--ssl-ca-certs", metavar="PEM", help="who signs clients' certificates")
    group.add_argument(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        default=0,
        help="a client's certificate is not asked for, optional or required",
    )
    group.add_argument("--ssl-ciphers", metavar="LIST", help="in OpenSSL's form, for TLS 1.2")
    group.add_argument(
        "--enable-ssl-refresh",
        action=argparse.BooleanOptionalAction,
        help="read these files again when they change",
    )


@dataclass(frozen=True)
class Certificate:
    chain: str
    key: str | None
    client_authorities: str | None
    verify_mode: ssl.VerifyMode
    ciphers: str | None
    is_refreshed: bool

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Certificate | None":
        others = args.ssl_keyfile, args.ssl_ca_certs, args.ssl_cert_reqs, args.ssl_ciphers
        if not args.ssl_certfile:
            if any(others) or args.enable_ssl_refresh:
                raise StartupError("TLS needs --ssl-certfile. Add that too.")
            return None
        if args.ssl_cert_reqs and not args.ssl_ca_certs:
            raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs. Add that too.")
        if args.ssl_ca_certs and not args.ssl_cert_reqs:
            logger.warning("Clients need no certificate. --ssl-cert-reqs 2 would require one")
        certificate = cls(
            chain=args.ssl_certfile,
            key=args.ssl_keyfile or None,
            client_authorities=args.ssl_ca_certs or None,
            verify_mode=ssl.VerifyMode(args.ssl_cert_reqs),
            ciphers=args.ssl_ciphers,
            is_refreshed=bool(args.enable_ssl_refresh),
        )
        certificate.context()  # which checks the files
        return certificate

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = self.verify_mode
        try:
            culprit, cure = "--ssl-certfile and --ssl-keyfile", "Give a matching pair of PEM files"
            context.load_cert_chain(self.chain, self.key, password=_refuse_password)
            if self.client_authorities:
                culprit, cure = "--ssl-ca-certs", "Give a PEM file of certificates"
                context.load_verify_locations(self.client_authorities)
            if self.ciphers:
                culprit, cure = "--ssl-ciphers", "`openssl ciphers` lists them"
                context.set_ciphers(self.ciphers)
        except OSError as error:
            raise StartupError(f"{culprit} cannot be used ({error}). {cure}.") from None
        return context

    async def refresh(self, serving: ssl.SSLContext) -> None:
        """New connections get a renewed certificate. A half-written pair leaves the last in use."""
        seen = self._versions()
        while self.is_refreshed:
            await asyncio.sleep(REFRESH_SECONDS)
            before, seen = seen, self._versions()
            if seen == before:
                continue
            try:
                renewed = self.context()
            except StartupError as error:
                logger.warning("The last certificate stays in use: %s", error)
                continue
            # A listening socket keeps its context, but each handshake may switch to another.
            serving.sni_callback = lambda peer, *_, to=renewed: setattr(peer, "context", to)
            logger.info("The TLS files were read again")

    def _versions(self) -> list[int]:
        files = filter(None, (self.chain, self.key, self.client_authorities))
        try:
            return [Path(file).stat().st_ctime_ns for file in files]
        except OSError:
            return []


def _refuse_password() -> NoReturn:
    """OpenSSL would otherwise ask the terminal."""
    raise StartupError("--ssl-keyfile is encrypted. Decrypt it with `openssl pkey`.")
