"""A link as the API takes it: with secrets, of which only the keys are kept."""

from msgspec import UNSET, UnsetType

from meshmq.errors import invalid
from meshmq_mesh.keyring import Keys, keys_of
from meshmq_node.statemachine.settings import LinkSettings


class LinkRequest(LinkSettings, frozen=True, forbid_unknown_fields=True):
    secret: str | UnsetType | None = UNSET  # Left out, it stays as it is. None removes it.
    old_secret: str | None = None  # It holds too, until the secret is set without it.

    @property
    def settings(self) -> LinkSettings:
        return LinkSettings(*(getattr(self, name) for name in LinkSettings.__struct_fields__))

    def keys(self) -> Keys | None:
        """None keeps the link's present ones. Raises InvalidInput."""
        if not isinstance(self.secret, str):
            if self.old_secret is not None:
                message = "The setting 'old_secret' needs a 'secret'. Nothing was changed."
                raise invalid("setting", message, "Send the new one beside it.")
            return None if self.secret is UNSET else ()
        # As from a file, so that the two ends agree whichever way each was given it.
        secrets = [each.strip() for each in (self.secret, self.old_secret) if each is not None]
        if not all(secrets) or any("\ud800" <= each <= "\udfff" for each in "".join(secrets)):
            message = "A link's secret cannot be empty, or invalid Unicode. Nothing was changed."
            raise invalid("setting", message, 'To remove it, send {"secret": null}.')
        return keys_of(*secrets)
