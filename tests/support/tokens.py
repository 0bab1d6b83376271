"""An OAuth server that gives signed tokens for client credentials."""

import json
import time
from base64 import b64decode, urlsafe_b64encode
from urllib.parse import parse_qs, unquote_plus

from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256

from tests.support.json_server import JsonService

AUDIENCE = "kafka"
ISSUER = "adflow-tests"
CLIENT_SECRET = "cl1ent:s3cret+w/rd"
# A token lasts this much longer than its client is told, so that a busy machine still renews it in time.
GRACE_S = 4


def _encode(data):
    return urlsafe_b64encode(data).rstrip(b"=").decode()


class TokenServer(JsonService):
    """Every client has CLIENT_SECRET. The scope "forged" gets a token that another key has signed."""

    def __init__(self, certificates):
        super().__init__(certificates)
        self.life_s = 3600
        self.is_down = False
        self.issued = []
        self._ca = certificates.ca
        self._key, self._other_key = (rsa.generate_private_key(65537, 2048) for _ in range(2))

    def settings(self, client):
        return {
            "kafka_oauth_token_url": f"{self.url}/token",
            "kafka_oauth_client_id": client,
            "kafka_oauth_client_secret": CLIENT_SECRET,
            "kafka_oauth_ca_file": self._ca,
        }

    def public_keys(self):
        modulus = _encode(self._key.public_key().public_numbers().n.to_bytes(256))
        return json.dumps({"keys": [{"kty": "RSA", "kid": "1", "alg": "RS256", "n": modulus, "e": "AQAB"}]})

    def answer(self, path, headers, body):
        form = parse_qs(body)
        client, secret = map(unquote_plus, b64decode(headers["Authorization"].split()[1]).decode().split(":"))
        if self.is_down or path != "/token":
            return (503 if self.is_down else 404), {}
        if secret != CLIENT_SECRET or form["grant_type"] != ["client_credentials"]:
            return 401, {"error": "invalid_client", "error_description": f"{secret} is wrong"}
        now_s = int(time.time())
        expiry_s = now_s + self.life_s + GRACE_S
        claims = {"sub": client, "aud": AUDIENCE, "iss": ISSUER, "iat": now_s, "exp": expiry_s}
        parts = ({"alg": "RS256", "kid": "1"}, claims | {"jti": str(len(self.issued))})
        signed = ".".join(_encode(json.dumps(part).encode()) for part in parts)
        key = self._other_key if form.get("scope") == ["forged"] else self._key
        token = f"{signed}.{_encode(key.sign(signed.encode(), padding.PKCS1v15(), SHA256()))}"
        self.issued.append(token)
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": self.life_s}
