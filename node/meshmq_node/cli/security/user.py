"""`meshmq user` and `meshmq profile`, which manage logins and their rights."""

import os
from typing import Any

import click

from meshmq_node.cli.common.resources import Resource
from meshmq_node.cli.common.shared_options import Decorator, local_option, stacked
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document

_USER = Resource("user", "alice", ("name", "role", "enabled", "has_password", "profile", "queues"))
_PROFILE = Resource("profile", "sensors", ("name", "publish", "subscribe"))


def _patterns(flag: str, name: str, what: str) -> Decorator:
    text = f"{what} It may repeat, and replaces the list. '' empties that."
    return click.option(flag, name, metavar="PATTERN", type=str.strip, multiple=True, help=text)


_SHARED: list[Decorator] = [
    click.argument("name"),
    _patterns("--publish", "publish", "Topics that it may publish to."),
    _patterns("--subscribe", "subscribe", "Topics that it may subscribe to."),
    _patterns("--exchange", "exchanges", "Names of exchanges that it may publish to and bind."),
    _patterns("--declare", "declare", "Names of queues and exchanges that it may make and delete."),
    click.option("--description", help="A note for people."),
    local_option,
]
_OWN: list[Decorator] = [
    _patterns("--queue", "queues", "Names of queues that it may use."),
    click.option(
        "--role",
        type=click.Choice(["none", "viewer", "admin"]),
        help="Whether it may read, or also change, its tenant's settings.",
    ),
    click.option("--profile", metavar="NAME", help="Take rights from a profile, or '' for none."),
    click.option("--enable/--disable", "enabled", default=None, help="Whether it may log in."),
    click.option("--ask-password", is_flag=True, help="Ask for its password on the terminal."),
    click.option("--password-file", metavar="FILE", help="Read its password from a file, or -."),
    click.option("--no-password", is_flag=True, help="Let it in only by certificate or token."),
]
_KEEP_OLD = click.option(
    "--keep-old-password",
    is_flag=True,
    default=None,
    help="Let the present password work beside the new one, until `meshmq user retire-password`.",
)


def _with(options: list[Decorator]) -> Decorator:
    return stacked(*options, target.http_url_option, output.json_option)


def _settings(flags: dict[str, Any]) -> Document:
    given = {key: value for key, value in flags.items() if value not in (None, ())}
    lists = {key: [*filter(None, each)] for key, each in given.items() if isinstance(each, tuple)}
    return given | lists | ({"profile": None} if given.get("profile") == "" else {})


def _user_settings(
    ask_password: bool, password_file: str | None, no_password: bool, **flags: Any
) -> Document:
    """No flag takes the password itself, which other users of the machine could then read."""
    if ask_password + (password_file is not None) + no_password > 1:
        raise click.UsageError("Give one of --ask-password, --password-file and --no-password.")
    if ask_password and not os.isatty(0):
        raise click.UsageError("There is no terminal to ask on. Use --password-file.")
    settings = _settings(flags) | ({"password": None} if no_password else {})
    if ask_password:
        asked = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
        settings["password"] = asked
    elif password_file is not None:
        path = "/dev/stdin" if password_file == "-" else password_file
        settings["password"] = target.secret_in(path, "--password-file")
    return settings


@click.group(
    commands=[*_USER.commands(), _USER.deletion()],
    epilog=output.examples("meshmq user create alice --ask-password", "meshmq user list"),
)
def user() -> None:
    """Manage a tenant's users, and their rights."""


@user.command(
    "create",
    epilog=output.examples(
        "meshmq user create shop --password-file pw --publish 'orders/>' --queue 'shop-*'"
    ),
)
@_with(_SHARED + _OWN)
def create_user(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Create a user. Whatever it is not granted is denied."""
    _USER.create(name, _user_settings(**flags), Api(url), as_json)


@user.command("update", epilog=output.examples("meshmq user update alice --disable"))
@_with([*_SHARED, *_OWN, _KEEP_OLD])
def update_user(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Change the settings that are given. Open connections follow at once."""
    settings = _user_settings(**flags)
    if settings.get("keep_old_password") and settings.get("password") is None:
        raise click.UsageError("--keep-old-password goes with --ask-password or --password-file.")
    _USER.update(name, settings, Api(url), as_json)


@user.command("retire-password", epilog=output.examples("meshmq user retire-password alice"))
@_with([click.argument("name")])
def retire_password(name: str, url: str, as_json: bool) -> None:
    """End a user's old password, and the connections that logged in with it."""
    document = Api(url).request("DELETE", f"{_USER.path(name)}/old-password")
    output.say_change(document, f"The {_USER.label(name)} has no old password now.", as_json)


@click.group(
    commands=[*_PROFILE.commands(), _PROFILE.deletion()],
    epilog=output.examples("meshmq profile list", "meshmq user update s1 --profile sensors"),
)
def profile() -> None:
    """Manage profiles: rights that several users share."""


@profile.command(
    "create",
    epilog=output.examples("meshmq profile create sensors --publish 'data/$client-username/>'"),
)
@_with(_SHARED)
def create_profile(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Create a profile."""
    _PROFILE.create(name, _settings(flags), Api(url), as_json)


@profile.command("update", epilog=output.examples("meshmq profile update sensors --subscribe ''"))
@_with(_SHARED)
def update_profile(name: str, url: str, as_json: bool, **flags: Any) -> None:
    """Change the settings that are given."""
    _PROFILE.update(name, _settings(flags), Api(url), as_json)
