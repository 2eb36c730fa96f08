"""Commands that define users and profiles."""

from msgspec.structs import replace

from meshmq.errors import Problem, quoted
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.access import users
from meshmq_node.statemachine.access.users import ANONYMOUS
from meshmq_node.statemachine.commands import PutProfile, PutUser
from meshmq_node.statemachine.state import State


def user_not_found(name: str) -> Problem:
    message = f"This tenant has no user named {quoted(name)}. Nothing was changed."
    return Problem("user-not-found", message, "`meshmq user list` lists them.")


def profile_not_found(name: str) -> Problem:
    message = f"This tenant has no profile named {quoted(name)}. Nothing was changed."
    return Problem("profile-not-found", message, "Create it first.")


def put_user(state: State, command: PutUser) -> Problem | None:
    if (tenant := state.tenants.get(command.tenant)) is None:
        return problems.tenant_not_found(command.tenant)
    name, old, new = command.name, tenant.users.get(command.name), command.user
    if old is None and (new is None or command.only is not None):
        return user_not_found(name)
    if old is None and len(tenant.users) >= users.USERS_PER_TENANT_MAX:
        return problems.too_many("users in a tenant", users.USERS_PER_TENANT_MAX)
    if command.expected_password_hashes not in (None, old.password_hashes if old else ()):
        message = f"The password of {quoted(name)} was changed meanwhile. Nothing was changed."
        return Problem("precondition-failed", message, "Look at the user, and try again.")
    if old and new and command.only is not None:
        new = replace(old, **{field: getattr(new, field) for field in command.only})
    elif old and new and command.keeps_password:
        new = replace(new, password_hash=old.password_hash, old_password_hash=old.old_password_hash)
    if new is None:
        del tenant.users[name]
        state.record_deleted(tenant.name, "user", name)
        tenant.semp_notes.forget("user", name)
    elif new.profile is not None and new.profile not in tenant.profiles:
        return profile_not_found(new.profile)
    else:
        if old is None:
            state.record_created(tenant.name, "user", name)
        elif new != old:
            state.record_changed(tenant.name, "user", name)
        tenant.users[name] = new
        tenant.is_guarded |= name != ANONYMOUS
    state.users_version += 1
    return None


def put_profile(state: State, command: PutProfile) -> Problem | None:
    if (tenant := state.tenants.get(command.tenant)) is None:
        return problems.tenant_not_found(command.tenant)
    name, old, new = command.name, tenant.profiles.get(command.name), command.profile
    if old is None and (new is None or command.only is not None):
        return profile_not_found(name)
    if old is None and len(tenant.profiles) >= users.PROFILES_PER_TENANT_MAX:
        return problems.too_many("profiles in a tenant", users.PROFILES_PER_TENANT_MAX)
    if old and new and command.only is not None:
        new = replace(old, **{field: getattr(new, field) for field in command.only})
    if new is not None:
        if old is None:
            state.record_created(tenant.name, "profile", name)
        elif new != old:
            state.record_changed(tenant.name, "profile", name)
        tenant.profiles[name] = new
    elif holder := next(
        (each for each, user in tenant.users.items() if user.profile == name), None
    ):
        message = f"Profile {quoted(name)} is in use, by {quoted(holder)}. Nothing was changed."
        return Problem("profile-in-use", message, "Give its users another first.")
    else:
        del tenant.profiles[name]
        state.record_deleted(tenant.name, "profile", name)
        tenant.semp_notes.forget("profile", name)
    state.users_version += 1
    return None
