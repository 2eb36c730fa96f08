"""The part of /api/v1 that exports a site's definitions, and applies a file of them."""

import asyncio
from functools import partial
from typing import Any

from aiohttp import web

from meshmq.errors import MeshMQError, Problem
from meshmq.topics import DEFAULT_TENANT
from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Download, Route
from meshmq_node.admin.api.parameters import (
    BASIS,
    CONFIRM,
    DISCARD,
    DRY_RUN,
    Parameter,
)
from meshmq_node.admin.definitions import exporting, file_errors, file_formats, layout
from meshmq_node.admin.definitions.file_errors import FileSyntaxError, LocatedProblem
from meshmq_node.admin.definitions.kinds import KINDS, Kind
from meshmq_node.admin.definitions.layout import SITE, TENANTS
from meshmq_node.admin.definitions.planning import Plan
from meshmq_node.admin.definitions.restrictions import Notes
from meshmq_node.admin.services import policy_warnings, remote_queues
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security import permissions
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine import commands, formats
from meshmq_node.statemachine.effects import RefusedChange
from meshmq_node.statemachine.machine import Machine

_FORMAT = Parameter("format", "The syntax of the file.", choices=file_formats.FORMATS)
_PRUNE = Parameter("prune", "Also delete what the file does not name, unless it is local.", bool)
_WAITING_MAX = 8
_BUSY = Problem(
    "overloaded", "This node is applying other files. Nothing was changed.", "Try again later."
)


def routes(management: Management, gateway: Gateway, machine: Machine) -> list[Route]:
    definitions = _Definitions(management, gateway, machine)
    return [
        Route(
            "GET",
            "definitions",
            definitions.export,
            "Export the site's definitions, or those of the tenant that is named",
            parameters=(_FORMAT,),
            returns=schemas.definitions(),
        ),
        Route(
            "POST",
            "definitions",
            definitions.apply,
            "Make all the changes that a file in JSON, YAML or TOML asks for, or none",
            schemas.definitions(),
            (_FORMAT, DRY_RUN, _PRUNE, DISCARD, CONFIRM, BASIS),
            schemas.Applied,
        ),
    ]


class _Definitions:
    def __init__(self, management: Management, gateway: Gateway, machine: Machine) -> None:
        self._management = management
        self._gateway = gateway
        self._status = management.status
        self._machine = machine
        # Files are applied one at a time, because a parsed file takes many times its size in
        # memory.
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def export(self, call: Call) -> Document | Download:
        form, login = _FORMAT.text(call.query), call.login
        await self._management.catch_up()
        self._management.find_tenant(login.tenant)
        state = self._status.state
        is_whole = login.is_operator and login.tenant == DEFAULT_TENANT
        is_whole = is_whole and not call.query.get("tenant")
        names = [name for name in sorted(state.tenants) if not state.tenants[name].settings.local]
        # Everything is copied with no await in between, so that the export is consistent.
        taken = {
            tenant: [
                (kind, exporting.portable(state, tenant, kind)) for kind in layout.kinds_of(tenant)
            ]
            for tenant in ([*names, SITE] if is_whole else [login.tenant])
        }
        notes = {tenant: Notes(state, tenant) for tenant in taken}

        def assemble() -> Document:
            found = {tenant: _sections(kinds, notes[tenant]) for tenant, kinds in taken.items()}
            if not is_whole:
                return found[login.tenant] or {"queues": {}}
            of_site = found.pop(SITE)
            return {TENANTS: found, **of_site}

        document = await asyncio.to_thread(assemble)
        if form in (None, "json"):
            return document
        text = await asyncio.to_thread(file_formats.write, document, form)
        return Download(partial(_send, text, f"application/{form}"))

    async def apply(self, call: Call) -> Document:
        if self._waiting >= _WAITING_MAX:
            raise MeshMQError(_BUSY)
        self._waiting += 1
        try:
            async with self._turn:
                return await self._read_and_apply(call)
        finally:
            self._waiting -= 1

    async def _read_and_apply(self, call: Call) -> Document:
        try:
            source = await asyncio.to_thread(file_formats.read, call.body, _FORMAT.text(call.query))
        except FileSyntaxError as error:
            raise MeshMQError(file_errors.in_file("The body", error.line, error.problem)) from None
        try:
            if source.guessed_line:
                await asyncio.to_thread(layout.refuse_guessed_secrets, source.document)
            return await self._apply(call, source.document)
        except MeshMQError as error:
            if not isinstance(problem := error.problem, LocatedProblem):
                raise
            line = await asyncio.to_thread(source.line_of, problem.key)
            facts = problem.code, problem.message, problem.remedy, problem.key, line
            raise MeshMQError(LocatedProblem(*facts)) from None

    async def _apply(self, call: Call, document: Document) -> Document:
        dry_run, discard_max = DRY_RUN.flag(call.query), DISCARD.number(call.query) or 0
        plan = await self._plan(call.login, document, _PRUNE.flag(call.query))
        steps, pending = plan.steps, []
        changes = [step.command for step in steps]
        state = self._status.state
        warnings, basis = list[str](), policy_warnings.basis_of(state)
        for at, change in enumerate(changes):
            if isinstance(change, commands.PutPolicy):
                links = [e.name for e in changes if isinstance(e, commands.PutLink) and e.settings]
                warnings = policy_warnings.warnings_for(
                    state, self._status.known_sites(), change.policy, links
                )
                changes[at] = policy_warnings.command_for(state, change.policy)
        refused = await remote_queues.first_refusal(self._management, changes)
        losses = outcome = refused or self._machine.try_changes(changes)
        deleted = 0 if isinstance(losses, RefusedChange) else sum(losses)
        if dry_run:
            self._check_storable(changes)
        if changes and not dry_run and not isinstance(losses, RefusedChange):
            is_current = BASIS.text(call.query) in (None, basis)
            policy_warnings.require_confirmation(
                warnings, is_confirmed=CONFIRM.flag(call.query) and is_current
            )
            result = await self._management.commit(commands.Apply(changes, discard_max))
            if isinstance(result, RefusedChange):
                outcome = result
            elif isinstance(result, int):
                deleted = result
                pending = await self._management.wait_for_sites(self._status.state.interest_version)
        if isinstance(outcome, RefusedChange):
            raise file_errors.error_at(steps[outcome.at].key, outcome.problem)
        return {
            "dry_run": dry_run,
            "changes": [
                step.change | {"deleted_messages": count}
                for step, count in zip(steps, outcome, strict=True)
                if step.change is not None
            ],
            "unchanged": plan.unchanged,
            "deleted_messages": deleted,
            "pending_sites": pending,
            "warnings": warnings,
            "basis": basis if warnings else None,
        }

    def _check_storable(self, changes: list[commands.Command]) -> None:
        """Refuse in a dry run what committing would, since other sites may be changed first."""
        try:
            formats.encode(commands.Apply(changes, 0), self._status.state.version)
        except formats.NotStorable as feature:
            raise MeshMQError(self._gateway.upgrade_unfinished(str(feature))) from None

    async def _plan(self, login: Login, document: Document, prune: bool) -> Plan:
        def check_right(kind: Kind) -> None:
            if kind.is_for_operator:
                permissions.check_operator(login)

        parts = layout.parts(document, login.tenant)
        for tenant, part in parts.items():
            try:
                if tenant != SITE:
                    permissions.check_tenant(login, tenant)
                elif part.sections:
                    # Even a dry run would reveal the site's own settings.
                    permissions.check_operator(login)
            except MeshMQError as error:
                raise file_errors.error_at(
                    part.key or (*part.sections,)[:1], error.problem
                ) from None
        await self._management.catch_up()
        state = self._status.state
        is_whole = TENANTS in document and login.is_operator
        plan = Plan(self._gateway, state, login, check_right)
        for tenant, part in parts.items():
            is_local = tenant in state.tenants and state.tenants[tenant].settings.local
            pruned = [
                kind
                for kind in (KINDS if prune and not (is_local and is_whole) else ())
                if login.is_operator or not kind.is_for_operator
                if not kind.is_of_site or is_whole or kind.key in document
            ]
            await plan.match(tenant, part, pruned)
        for tenant in sorted(state.tenants.keys() - parts.keys()) if prune and is_whole else ():
            plan.prune_tenant(tenant)
            await asyncio.sleep(0)
        return plan


def _sections(kinds: list[tuple[Kind, Any]], notes: Notes) -> Document:
    sections = {kind.key: exporting.section(kind, objects, notes) for kind, objects in kinds}
    return {key: section for key, section in sections.items() if section is not None}


async def _send(text: str, content_type: str, request: web.Request) -> web.Response:
    return web.Response(text=text, content_type=content_type)
