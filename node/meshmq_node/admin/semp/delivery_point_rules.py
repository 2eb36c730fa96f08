"""Translates a REST consumer into a receiver, and a queue binding into a rule.

Settings that SEMP has no attribute for, such as a receiver's `ca`, keep their present values.
"""

import re
from hashlib import blake2b

from msgspec.structs import replace

from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.attributes import Values
from meshmq_node.admin.services import rule_secrets
from meshmq_node.statemachine.rules.parts import Basic, OAuth, Receiver, Rule

_PLAIN_NAME = re.compile(r"[\w.-]{1,60}", re.ASCII)
_HOST = re.compile(r"[\w.-]+|\[?([0-9A-Fa-f.]*:[0-9A-Fa-f:.]+)\]?", re.ASCII)
_URL = re.compile("https?://", re.IGNORECASE)
_STATUSES = re.compile(r"\s*([345][0-9]{2})(?:-([345][0-9]{2}))?\s*")
_EXPRESSION = re.compile(r"\$\{([^}]*)\}?")
_LEVEL = re.compile(r"topic\((-?[0-9]{1,3})\)")
_FIELDS = {
    "msgId()": "id",
    # Scripts use this to tell messages apart. The id does so, and survives a retry.
    "uuid()": "id",
    "topic()": "topic",
    "partitionKey()": "key",
    "utcDate()": "date",
    "utcYear()": "year",
    "utcMonth()": "month",
    "utcDay()": "day",
}


def part_name(*names: str) -> str:
    """Return the name of a receiver or rule.

    SEMP's names allow more characters, so such a name gets a hash that keeps it distinct.
    """

    def plain(name: str) -> str:
        if _PLAIN_NAME.fullmatch(name):
            return name
        digest = blake2b(name.encode(), digest_size=8).hexdigest()
        return f"{re.sub(r'[^0-9A-Za-z]', '-', name[:40])}@{digest}"

    return ":".join(["semp", *map(plain, names)])


def receiver(consumer: Values, present: object) -> Receiver:
    """Raises MeshMQError."""
    if not (found := _HOST.fullmatch(consumer["remoteHost"])):
        raise errors.bad_value("remoteHost", "Give only a host's name or address.")
    host = f"[{found[1]}]" if found[1] else found[0]
    by_header = consumer["authenticationScheme"] == "http-header"
    header = consumer["authenticationHttpHeaderName"]
    old = present if isinstance(present, Receiver) else None
    new = replace(
        old or Receiver(),
        url=f"{'https' if consumer['tlsEnabled'] else 'http'}://{host}:{consumer['remotePort']}",
        method=consumer["httpMethod"].upper(),
        auth=_auth(consumer),
        secret_headers={header: consumer.get("authenticationHttpHeaderValue", "")}
        if by_header
        else {},
        timeout_ms=consumer["maxPostWaitTime"] * 1000,
        retry_delay_ms=consumer["retryDelay"] * 1000,
        retry_delay_max_ms=consumer["retryDelay"] * 1000,
        dead_letter_statuses=statuses(consumer["rejectedStatusCodeList"]),
    )
    # SEMP supplies the login and the secret headers. Any other secret is inherited from the present
    # receiver, and must not be sent to another host.
    inherited = rule_secrets.plain(Receiver(headers=new.headers, signing_secret=new.signing_secret))
    has_secret = rule_secrets.hide(inherited) != inherited
    if old and has_secret and rule_secrets.hosts(old) != rule_secrets.hosts(new):
        raise errors.not_allowed(
            "Its receiver has a signing_secret, or a secret in its headers, for another host.",
            "Change the receiver's url through /api/v1 first, and give the secret again there.",
        )
    return new


def _auth(consumer: Values) -> Basic | OAuth | None:
    if consumer["authenticationScheme"] == "http-basic":
        password = consumer.get("authenticationHttpBasicPassword", "")
        return Basic(consumer["authenticationHttpBasicUsername"], password)
    if consumer["authenticationScheme"] == "oauth-client":
        return OAuth(
            consumer["authenticationOauthClientTokenEndpoint"],
            consumer["authenticationOauthClientId"],
            consumer.get("authenticationOauthClientSecret", ""),
            consumer["authenticationOauthClientScope"] or None,
        )
    return None


def statuses(text: str) -> tuple[int, ...]:
    """Raises MeshMQError."""
    listed: set[int] = set()
    for each in text.split(",") if text else ():
        if not (found := _STATUSES.fullmatch(each)) or found[1] > (found[2] or found[1]):
            remedy = "List statuses from 300 to 599, or ranges of them, as in 400-404,410."
            raise errors.bad_value("rejectedStatusCodeList", remedy)
        listed.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return tuple(sorted(listed))


def rule(point: str, queue: str, binding: Values, is_enabled: bool, present: object) -> Rule:
    """Raises MeshMQError."""
    target = binding["postRequestTarget"]
    if _URL.match(target):
        raise errors.bad_value("postRequestTarget", "Give only a path. The consumer has the host.")
    if target and not target.startswith("/"):
        target = f"/{target}"
    is_plain = binding["requestTargetEvaluation"] == "none"
    return replace(
        present if isinstance(present, Rule) else Rule(),
        queue=queue,
        receiver=part_name(point),
        enabled=is_enabled,
        owner=None,
        path=target.replace("${", "$${") if is_plain else _template("postRequestTarget", target),
        headers={
            name: _template("headerValue", each["headerValue"])
            for name, each in binding.get("_requestHeaders", {}).items()
        },
        secret_headers={
            name: each.get("headerValue", "")
            for name, each in binding.get("_protectedRequestHeaders", {}).items()
        },
    )


def _template(attribute: str, text: str) -> str:
    def placeholder(found: re.Match[str]) -> str:
        call, is_closed = found[1].strip(), found[0].endswith("}")
        # After a literal `$`, the placeholder would be read as `$${`, the escape for `${`.
        if is_closed and not text.endswith("$", 0, found.start()):
            if call in _FIELDS:
                return f"${{system:{_FIELDS[call]}}}"
            if level := _LEVEL.fullmatch(call):
                return f"${{level:{level[1]}}}"
        remedy = f"An expression must be just one of topic(NUMBER), {', '.join(_FIELDS)}."
        raise errors.unsupported(attribute, remedy)

    return _EXPRESSION.sub(placeholder, text)
