"""Servers that ask for TLS, passwords and rights."""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import trustme
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography.hazmat.primitives import serialization

from tests.support.servers import own_kafka
from tests.support.tokens import AUDIENCE, ISSUER, TokenServer
from tests.support.topics import Topics

PASSWORD = "s3cret-w0rd"
# Every user has PASSWORD under every mechanism. Only `root` and the client certificate need no ACL.
_USERS = ("root", "alice", "bob")
_RESOURCES = {"Topic": 2, "Group": 3, "Cluster": 4, "TransactionalId": 5}
_PATTERNS = {"literal": 3, "prefixed": 4}
_OPERATIONS = {
    "All": 2,
    "Read": 3,
    "Write": 4,
    "Create": 5,
    "Delete": 6,
    "Alter": 7,
    "Describe": 8,
    "DescribeConfigs": 10,
    "AlterConfigs": 11,
}
_ALLOW = 3


class Certificates:
    """PEM files: a CA, the certificates it signed for 127.0.0.1 and for a client, and an unrelated CA."""

    def __init__(self, folder):
        authority = trustme.CA()
        self.ca, self.other_ca = folder / "ca.pem", folder / "other-ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        trustme.CA().cert_pem.write_to_path(self.other_ca)
        self.server_cert, self.server_key = self._issue(authority, folder, "server", "127.0.0.1")
        self.client_cert, self.client_key = self._issue(authority, folder, "client", "client.test")

    @staticmethod
    def _issue(authority, folder, name, identity):
        leaf = authority.issue_cert(identity, common_name=name, key_type=trustme.KeyType.RSA)
        cert, key = folder / f"{name}.pem", folder / f"{name}.key"
        leaf.cert_chain_pems[0].write_to_path(cert)
        # Kafka reads only PKCS #8.
        key.write_bytes(
            serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None).private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        return cert, key


class SecuredKafka:
    """`address` is an open listener for the test itself; `settings` gives a worker one of the closed ones."""

    def __init__(self, address, ports, certificates, tokens):
        self.address = address
        self.tokens = tokens
        self._ports = ports
        self._certificates = certificates

    def settings(self, security, mechanism="PLAIN", user="root"):
        settings = {"kafka": f"127.0.0.1:{self._ports[security]}", "kafka_security": security}
        if "SSL" in security:
            settings["kafka_ca_file"] = self._certificates.ca
        if "SASL" in security:
            return settings | {
                "kafka_sasl_mechanism": mechanism,
                "kafka_username": user,
                "kafka_password": PASSWORD,
            }
        return settings | {
            "kafka_cert_file": self._certificates.client_cert,
            "kafka_key_file": self._certificates.client_key,
        }

    def oauth_settings(self, user="root"):
        return {
            "kafka": f"127.0.0.1:{self._ports['OAUTH']}",
            "kafka_security": "SASL_SSL",
            "kafka_ca_file": self._certificates.ca,
            "kafka_sasl_mechanism": "OAUTHBEARER",
            **self.tokens.settings(user),
        }

    def allow(self, user, resource, pattern, name, operations):
        async def create(client):
            for operation in operations:
                what = (_RESOURCES[resource], name, _PATTERNS[pattern])
                request = CreateAclsRequest(*what, f"User:{user}", "*", _OPERATIONS[operation], _ALLOW)
                [(code, message)] = (await client._send_request(request)).creation_responses
                assert code == 0, message

        Topics(self.address).admin(create)


@contextmanager
def secured_kafka(folder, certificates):
    kafka = own_kafka(folder)
    [node] = kafka.nodes
    ports = {"SSL": node.port + 2, "SASL_SSL": node.port + 3, "SASL_PLAINTEXT": node.port + 4}
    protocols = {name: name for name in ("PLAINTEXT", *ports)} | {"OAUTH": "SASL_SSL"}
    ports["OAUTH"] = node.port + 5
    tokens = TokenServer(certificates)
    keys = folder / "keys.json"
    keys.write_text(tokens.public_keys())
    keystore = folder / "keystore.pem"
    keystore.write_bytes(certificates.server_key.read_bytes() + certificates.server_cert.read_bytes())
    users = " ".join(f'user_{user}="{PASSWORD}"' for user in _USERS)
    logins = {
        "plain": f"plain.PlainLoginModule required {users}",
        "scram-sha-256": "scram.ScramLoginModule required",
        "scram-sha-512": "scram.ScramLoginModule required",
    }
    node.properties["listeners"] += "".join(f",{name}://127.0.0.1:{port}" for name, port in ports.items())
    node.properties |= {
        "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,"
        + ",".join(f"{name}:{protocol}" for name, protocol in protocols.items()),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:root",
        "ssl.principal.mapping.rules": "RULE:^.+$/root/",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keystore,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificates.ca,
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": ",".join(logins).upper(),
    } | {
        f"listener.name.{listener}.{mechanism}.sasl.jaas.config": f"org.apache.kafka.common.security.{login};"
        for listener in ("sasl_ssl", "sasl_plaintext")
        for mechanism, login in logins.items()
    }
    package, oauth = "org.apache.kafka.common.security.oauthbearer", "listener.name.oauth"
    node.properties |= {
        f"{oauth}.sasl.enabled.mechanisms": "OAUTHBEARER",
        f"{oauth}.oauthbearer.sasl.jaas.config": f"{package}.OAuthBearerLoginModule required;",
        f"{oauth}.oauthbearer.sasl.server.callback.handler.class": (
            f"{package}.OAuthBearerValidatorCallbackHandler"
        ),
        # The broker ends a connection when its token expires, as hosted clusters do.
        f"{oauth}.oauthbearer.connections.max.reauth.ms": 3_600_000,
        "sasl.oauthbearer.jwks.endpoint.url": keys.as_uri(),
        "sasl.oauthbearer.expected.audience": AUDIENCE,
        "sasl.oauthbearer.expected.issuer": ISSUER,
    }
    node.format_options = [
        f"--add-scram=SCRAM-SHA-{bits}=[name={user},password={PASSWORD}]"
        for bits in (256, 512)
        for user in _USERS
    ]
    allowed = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys.as_uri()}"
    with tokens, ExitStack() as running:
        with patch.dict(os.environ, JDK_JAVA_OPTIONS=allowed):
            running.enter_context(kafka)
        yield SecuredKafka(kafka.address, ports, certificates, tokens)
