"""Compares definitions with one site or several, and applies them to each in turn."""

import json
import os
import sys
from urllib.parse import urlencode

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq.topics import DEFAULT_TENANT
from meshmq_node.cli.common import prompts
from meshmq_node.cli.maintenance.definition_files import File, Joined
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Api, Document

PATH = "/api/v1/definitions"
_ANSWER_S_MAX = 600.0  # Each password is hashed, slowly on purpose.
_SIGNS = {"create": "+", "change": "~", "delete": "-"}
_ITEMS_SHOWN_WHOLE = 3


class Site:
    """The site of one URL, and what the user has agreed to there. Methods raise MeshMQError."""

    def __init__(
        self, api: Api, files: list[File], *, prune: bool, yes: bool, is_alone: bool
    ) -> None:
        self._api = api
        self.label = api.label
        self._joined = Joined(files, api.tenant or DEFAULT_TENANT)
        self._prune = prune
        self._yes = yes
        self._prefix = "" if is_alone else f"{self.label}: "
        self._discard = 2**62 if yes else 0
        self._basis: str | None = None  # Names the policy whose widening was agreed to.
        self._is_warned = False

    def plan(self) -> Document:
        return self._send(dry_run=True)

    def agree(self, plan: Document) -> None:
        """Ask, if the plan would destroy messages or export more."""
        self._basis = plan.get("basis")
        warnings, count = plan.get("warnings"), plan["deleted_messages"]
        if self._yes or not (warnings or count):
            return
        for line in _diff(plan) if os.isatty(0) else ():
            output.note(self._prefix + line)
        if warnings:
            prompts.confirm_warnings(self._prefix + " ".join(warnings))
            self._is_warned = True
        if count:
            consequence = f"{self._prefix}This would destroy {output.counted(count, 'message')}"
            prompts.confirm(consequence, "Go ahead?")
        # The node refuses to destroy more than this, so later arrivals cause a new prompt.
        self._discard = count

    def apply(self) -> Document:
        while True:
            try:
                return self._send(dry_run=False)
            except MeshMQError as error:
                if error.code not in ("messages-would-be-lost", "consent-needed"):
                    raise
            self.agree(self.plan())

    def show(self, answer: Document, as_json: bool) -> None:
        for line in () if as_json else _diff(answer):
            output.say(self._prefix + line)
        for warning in () if self._is_warned else answer.get("warnings", ()):
            output.note(f"{self._prefix}Warning: {warning}")
        output.say_change({"url": self.label} | answer, self._prefix + _summary(answer), as_json)

    def _send(self, *, dry_run: bool) -> Document:
        query = {"format": "json", "dry_run": dry_run, "prune": self._prune}
        query |= {"discard": self._discard}
        query |= {"confirm": True, "basis": self._basis} if self._basis else {}
        path = f"{PATH}?{urlencode(query).lower()}"
        try:
            return self._api.request("POST", path, self._joined.document)
        except MeshMQError as error:
            raise _prefixed(self._prefix, self._joined.locate(error.problem)) from None


def clients_of(urls: tuple[str, ...]) -> list[Api]:
    """Raises MeshMQError. A faulty URL is named by its place, since it may hold a password."""
    clients = []
    for place, url in enumerate(urls, 1):
        try:
            clients.append(Api(url, _ANSWER_S_MAX))
        except MeshMQError as error:
            raise _prefixed(f"URL {place}: " if len(urls) > 1 else "", error.problem) from None
    return clients


def compare(sites: list[Site], as_json: bool) -> int:
    """Show what would change at each site, and return how many differ. Raises MeshMQError."""
    return sum(bool(plan["changes"]) for plan in _plans(sites, as_json, shows=True))


def apply(sites: list[Site], as_json: bool) -> None:
    """Change no site until all would take the change. Raises MeshMQError."""
    if len(sites) > 1:
        for site, plan in zip(sites, _plans(sites, as_json, shows=False), strict=True):
            site.agree(plan)
    for at, site in enumerate(sites):
        try:
            answer = site.apply()
        except MeshMQError as error:
            if len(sites) == 1:
                raise
            output.report(error.problem, as_json=as_json)
            message = (
                f"Stopped at {site.label}. Applied at: {_labels(sites[:at])}. "
                f"Not tried: {_labels(sites[at + 1 :])}."
            )
            remedy = "Mend the cause, and run the same command again."
            raise MeshMQError(Problem("apply-unfinished", message, remedy)) from None
        site.show(answer, as_json)


def _plans(sites: list[Site], as_json: bool, *, shows: bool) -> list[Document]:
    """Ask every site, also after one has failed, so that a single run names all the faults."""
    plans, failed = [], []
    for site in sites:
        if len(sites) > 1 and sys.stderr.isatty():
            output.note(f"Checking {site.label}.")
        try:
            plans.append(site.plan())
        except MeshMQError as error:
            if len(sites) == 1:
                raise
            output.report(error.problem, as_json=as_json)
            failed.append(site)
        else:
            if shows:
                site.show(plans[-1], as_json)
    if failed:
        message = f"The files could not be checked at {_labels(failed)}. No site was changed."
        raise MeshMQError(Problem("check-failed", message, "Mend each cause above."))
    return plans


def _prefixed(prefix: str, problem: Problem) -> MeshMQError:
    return MeshMQError(Problem(problem.code, prefix + problem.message, problem.remedy))


def _labels(sites: list[Site]) -> str:
    return " and ".join(site.label for site in sites) or "none"


def _diff(answer: Document) -> list[str]:
    lines = []
    for change in answer["changes"]:
        words = [_SIGNS[change["action"]], change["kind"]]
        words += [quoted(change["name"])] if change["name"] else []
        if change["tenant"] not in (None, "default") and change["kind"] != "tenant":
            words.append(f"of tenant {quoted(change['tenant'])}")
        if change["deleted_messages"]:
            words.append(f"with {output.counted(change['deleted_messages'], 'message')}")
        lines.append(" ".join(words))
        lines += (f"    {key}: {_values(each)}" for key, each in change["settings"].items())
    return lines


def _values(change: Document) -> str:
    if "to" not in change:  # It only says which of several objects is deleted.
        return _shown(change["from"])
    old, new = change.get("from"), change["to"]
    if isinstance(old, list) and isinstance(new, list) and len(old + new) > 2 * _ITEMS_SHOWN_WHOLE:
        before, after = dict.fromkeys(map(_shown, old)), dict.fromkeys(map(_shown, new))
        gone = [f"-{each}" for each in before if each not in after]
        return " ".join(gone + [f"+{each}" for each in after if each not in before]) or "reordered"
    return f"{_shown(old)} -> {_shown(new)}" if "from" in change else _shown(new)


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _summary(answer: Document) -> str:
    if not answer["changes"]:
        return "Nothing to change."
    summary = output.counted(len(answer["changes"]), "change")
    if answer["deleted_messages"]:
        summary += f", destroying {output.counted(answer['deleted_messages'], 'message')}"
    return (
        f"Would make {summary}. Nothing was changed." if answer["dry_run"] else f"Made {summary}."
    )
