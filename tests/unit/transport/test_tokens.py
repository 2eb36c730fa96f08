"""Verifying OAuth tokens: clock skew, headers, and finding the signing key."""

import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from meshmq_node.gateway.security.bearer import token_in
from meshmq_node.statemachine.settings import OAuthSettings
from meshmq_node.transport.oauth import tokens
from tests.support.oauth_issuer import KEYS, OAUTH, public, token


def test_an_issuers_clock_may_be_ahead_and_no_token_lasts_the_longer_for_it():
    def result(**claims):
        found = tokens.verify(token(**claims), [public(KEYS["old"])], OAuthSettings(**OAUTH))
        return getattr(found, "user", found)

    now = int(time.time())
    assert result(nbf=now + 55, iat=now + 55) == "ann"
    assert result(nbf=now + 300) == "the token is not valid yet"
    assert result(exp=now - 1) == "the token has expired"
    assert result(aud=["account", "meshmq"], sub=1207, jti=5) == "1207"
    assert result(aud=["meshmq-test"]) == "the token is for another audience"


def test_a_token_is_known_however_its_header_is_laid_out():
    for layout in ('{ "alg": "ES256" }', json.dumps({"alg": "ES256"}, indent=2)):
        text = f"{jwt.utils.base64url_encode(layout.encode()).decode()}.e30.c2ln"
        assert token_in(text) == token_in(f"{text}\n") == text
    assert token_in("ewok.of.endor") is None


def test_each_kind_of_key_is_found_among_others_and_among_broken_ones():
    keys = {"ES256": KEYS["old"], "EdDSA": ed25519.Ed25519PrivateKey.generate()}
    keys["RS256"] = keys["PS256"] = rsa.generate_private_key(65537, 2048)
    listed = [{}, {"kty": "OKP"}, {"kty": "RSA", "n": 1, "e": []}, {"kty": "EC", "x": "", "y": ""}]
    listed += [{"kty": "AKP", "pub": "AA"}, public(KEYS["new"], use="enc", alg="ECDH-ES")]
    listed += [public(key, algorithm, use=None, alg=None) for algorithm, key in keys.items()]
    for algorithm, key in keys.items():
        result = tokens.verify(token("any", key, algorithm), listed, OAuthSettings(**OAUTH))
        assert getattr(result, "user", result) == "ann"
