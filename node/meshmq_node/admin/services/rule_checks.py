"""Checks rules and their parts before they reach the log. Each function raises MeshMQError."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from yarl import URL

from meshmq import tls, topics
from meshmq.errors import InvalidInput, invalid, quoted
from meshmq.templates.levels import Context, Template
from meshmq_node.admin.services.request_bodies import BadSetting
from meshmq_node.base import address_filter
from meshmq_node.base.selectors import compile_selector
from meshmq_node.rules import outputs, request_templates, requests
from meshmq_node.statemachine.queues.kinds import kind_of
from meshmq_node.statemachine.rules.parts import (
    Basic,
    Bearer,
    DeclaredEvent,
    Kind,
    OAuth,
    Part,
    Receiver,
    Rule,
    TopicTemplate,
)

PART_BYTES_MAX = 64 * 2**10
NAME_CHARACTERS_MAX = 150

_LIST_MAX = 100  # Fields and headers are limited, because each is evaluated per message.
_NAME = re.compile(r"\w[\w./@:-]*(?<!/)", re.ASCII)
_OUTPUTS_BY_SETTING = {
    "keys": ("id", "metadata"),
    "before": ("metadata",),
    "after": ("metadata",),
    "fields": ("payload",),
}


def check_name(kind: Kind, name: str) -> None:
    if len(name) > NAME_CHARACTERS_MAX or not _NAME.fullmatch(name) or "//" in name:
        remedy = (
            f"Use up to {NAME_CHARACTERS_MAX} letters, digits and _ . - / @ :, and a letter first."
        )
        message = f"{quoted(name)} cannot be the {kind.replace('-', ' ')}'s name."
        raise invalid(f"{kind}-name", message, remedy)


def check(name: str, part: Part) -> None:
    # JMESPath is loaded only by a node that needs it.
    from meshmq.templates.expressions import Effort
    from meshmq_node.rules.pipeline import context_for

    check_name(part.KIND, name)
    if isinstance(part, Rule):
        # This comes first, because the encoding below would fail on a subscription that is not
        # valid Unicode, without naming it.
        _check_source(part)
    if (size := len(msgspec.msgpack.encode(part))) > PART_BYTES_MAX:
        fault = f"The settings take {size:,} bytes, and the limit is {PART_BYTES_MAX:,}."
        raise BadSetting("", fault, "")
    context = context_for("", "", Effort())
    match part:
        case TopicTemplate():
            with _setting("levels"):
                Template(part.levels, context)
        case DeclaredEvent():
            with _setting("topic"):
                topics.check_subscription(part.topic)
        case Receiver():
            _check_receiver(part, context)
        case Rule():
            _check_steps(part, context)
            _check_destination(part, context)


@contextmanager
def _setting(key: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        code, message, remedy = msgspec.structs.astuple(error.problem)
        subject = code.partition("-")[2]
        raise invalid(subject, f"In {key!r}: {message} Nothing was changed.", remedy) from None


def _check_receiver(receiver: Receiver, context: Context) -> None:
    with _setting("url"):
        _check_origin(request_templates.UrlTemplate(receiver.url, "", context).origin)
    _check_headers(receiver, context)
    with _setting("auth"):
        _check_auth(receiver.auth)
    try:
        secret = receiver.signing_secret
        if secret is not None and not requests.signing_keys(secret):
            raise ValueError
    except ValueError:
        fault = "The signing_secret is empty, or is not base64 after whsec_."
        raise BadSetting("signing_secret", fault, "") from None
    try:
        if receiver.ca is not None:
            tls.trusting(receiver.ca)
    except InvalidInput:
        remedy = "Give the text of the file, from -----BEGIN CERTIFICATE----- on."
        raise BadSetting("ca", "The ca holds no certificate in PEM.", remedy) from None
    if "PRIVATE KEY" in (receiver.ca or ""):
        raise BadSetting("ca", "The ca holds a private key.", "Give only the certificate.")


def _check_origin(origin: str) -> None:
    """Refuse a forbidden IP address early. The webhook client also checks each connection."""
    host = URL(origin).raw_host or ""
    if address_filter.is_address(host) and (
        refusal := address_filter.refusal(host, allow_private=True)
    ):
        raise invalid("url", f"The address {host} is refused, as {refusal}.")


def _check_auth(auth: Basic | Bearer | OAuth | None) -> None:
    if isinstance(auth, Basic) and ":" in auth.username:
        raise invalid("setting", "A Basic user name cannot hold ':'.")
    if isinstance(auth, Bearer) and not re.fullmatch(r"[!-~]+", auth.token):
        raise invalid("setting", "A token must be printable ASCII, with no space.")
    if isinstance(auth, OAuth):
        _check_origin(request_templates.split_url(auth.token_url)[0])


def _check_headers(part: Receiver | Rule, context: Context) -> None:
    for key, headers in {"headers": part.headers, "secret_headers": part.secret_headers}.items():
        with _setting(key):
            _check_length(len(headers))
            for name, value in headers.items():
                request_templates.check_header(name, value)
    with _setting("headers"):
        request_templates.HeaderTemplates(part.headers, context)


def _check_length(count: int) -> None:
    if count > _LIST_MAX:
        raise invalid("setting", f"There are {count:,}, and the limit is {_LIST_MAX}.")


def _check_source(rule: Rule) -> None:
    if bool(rule.subscriptions) == (rule.queue is not None):
        fault = "A rule needs either subscriptions or a queue, and not both."
        raise BadSetting("", fault, 'Write "subscriptions": ["orders/>"], or "queue": "orders".')
    with _setting("subscriptions"):
        for subscription in rule.subscriptions:
            topics.check_subscription(subscription, on_queue=True)
        if rule.subscriptions and all(each.startswith("!") for each in rule.subscriptions):
            raise invalid("setting", "Exceptions alone match nothing.", 'Add one such as ">".')
    if rule.queue is not None:
        with _setting("queue"):
            topics.check_queue_name(rule.queue)
            if kind_of(rule.queue).has_own_consumer:
                raise invalid("setting", f"{quoted(rule.queue)} has a consumer of its own.")


def _check_steps(rule: Rule, context: Context) -> None:
    with _setting("event_filter"):
        compile_selector(rule.event_filter or "")
    for key in ("payload_filter", "keys", "before", "after"):
        with _setting(key):
            context.compile(getattr(rule, key) or "@")
    for key, needed in _OUTPUTS_BY_SETTING.items():
        if getattr(rule, key) and rule.output not in needed:
            fault = f"The setting {key!r} has no effect with the output {rule.output!r}."
            raise BadSetting(key, fault, f"Set output to {' or '.join(needed)}.")
    with _setting("fields"):
        _check_length(len(rule.fields or ()))
        outputs.compile_output(rule, context)
    if rule.lookup is not None:
        with _setting("lookup"):
            request_templates.TextTemplate(rule.lookup.path, context, str, str)
            context.compile(rule.lookup.select or "@")


def _check_destination(rule: Rule, context: Context) -> None:
    with _setting("path"):
        request_templates.TextTemplate(rule.path, context, str, str)
    _check_headers(rule, context)
    if rule.receiver is not None:
        return
    if rule.topic_template is None:
        fault = "The rule has nowhere to send its events."
        raise BadSetting("", fault, "Give it a topic_template, a receiver, or both.")
    posting = {"path": rule.path, "headers": rule.headers, "secret_headers": rule.secret_headers}
    for key, value in (posting | {"bundle_size": rule.bundle_size > 1}).items():
        if value:
            fault = f"The setting {key!r} has no effect without a receiver."
            raise BadSetting(key, fault, "Name one, or leave the setting out.")
