"""How adflow checks the certificate of a server."""

import ssl
from pathlib import Path


def client_context(ca_file: str | Path | None) -> ssl.SSLContext:
    """Trusts the certificates in `ca_file`, or else the system's. Raises OSError for an unreadable file."""
    context = ssl.create_default_context(cafile=ca_file)
    if ca_file:
        # Python 3.13 sets this flag, which refuses the private CAs that MySQL and Strimzi generate.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
