"""A link as the API takes it. The site stores only keys derived from the link's secrets."""

from msgspec import UNSET, UnsetType

from meshmq.errors import invalid
from meshmq_mesh.keyring import Keys, keys_of
from meshmq_node.statemachine.settings import LinkSettings


class LinkRequest(LinkSettings, frozen=True, forbid_unknown_fields=True):
    secret: str | UnsetType | None = UNSET  # If omitted, the secret is kept. None removes it.
    old_secret: str | None = None  # This is accepted too, until `secret` is next set without it.

    @property
    def settings(self) -> LinkSettings:
        return LinkSettings(*(getattr(self, name) for name in LinkSettings.__struct_fields__))

    def keys(self) -> Keys | None:
        """Return the keys to store, or None to keep the link's present ones.

        Raises InvalidInput.
        """
        if not isinstance(self.secret, str):
            if self.old_secret is not None:
                message = "The setting 'old_secret' needs a 'secret'. Nothing was changed."
                raise invalid("setting", message, "Send the new one beside it.")
            return None if self.secret is UNSET else ()
        # Whitespace is stripped, as it is from a secret in a file, so that both ends of the link
        # derive the same key however each was given the secret.
        secrets = [each.strip() for each in (self.secret, self.old_secret) if each is not None]
        if not all(secrets) or any("\ud800" <= each <= "\udfff" for each in "".join(secrets)):
            message = "A link's secret cannot be empty, or invalid Unicode. Nothing was changed."
            raise invalid("setting", message, 'To remove it, send {"secret": null}.')
        return keys_of(*secrets)
