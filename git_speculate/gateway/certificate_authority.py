"""The CA that signs the certificates with which the gateway terminates TLS for a service."""

import os
import ssl
import tempfile
import threading
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_CA_KEY_USAGE = x509.KeyUsage(
    digital_signature=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


class CertificateAuthority:
    """A CA that only this process's sandboxes trust. Its key is never written anywhere."""

    def __init__(self) -> None:
        self._private_key = ec.generate_private_key(ec.SECP256R1())
        self._issuer_name = _build_x509_name(f"git speculate {os.urandom(4).hex()}")
        self._contexts_by_host: dict[str, ssl.SSLContext] = {}
        self._lock = threading.Lock()
        builder = self._create_builder(self._issuer_name, self._private_key)
        builder = builder.add_extension(
            x509.BasicConstraints(ca=True, path_length=0), critical=True
        )
        builder = builder.add_extension(_CA_KEY_USAGE, critical=True)
        self.certificate_pem = self._sign_certificate(builder).decode()

    def get_server_context(self, host: str) -> ssl.SSLContext:
        with self._lock:
            if host not in self._contexts_by_host:
                self._contexts_by_host[host] = self._create_server_context(host)
            return self._contexts_by_host[host]

    def _create_server_context(self, host: str) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        builder = self._create_builder(_build_x509_name("gateway"), key)
        for extension in (
            x509.SubjectAlternativeName([x509.DNSName(host)]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._private_key.public_key()),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        ):
            builder = builder.add_extension(extension, critical=False)

        # The ssl module loads a key only from a file, so the key is encrypted in that file.
        password = os.urandom(16).hex().encode()
        encrypted_key = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._sign_certificate(builder) + encrypted_key)
            file.flush()
            context.load_cert_chain(file.name, password=password)
        return context

    def _create_builder(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey
    ) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._issuer_name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=30),  # a virtual machine's clock may lag
            not_valid_after=now + timedelta(days=300),
        )
        identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        return builder.add_extension(identifier, critical=False)

    def _sign_certificate(self, builder: x509.CertificateBuilder) -> bytes:
        certificate = builder.sign(self._private_key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)


def _build_x509_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
