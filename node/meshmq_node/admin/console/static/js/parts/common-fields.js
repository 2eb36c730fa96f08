// Fields that many forms have. See fields.js for what a field is.

export const NAME = { key: "name", label: "Name", required: true, wide: true };
export const DESCRIPTION = { key: "description", label: "Description", blank: "", wide: true };
export const LOCAL = {
  key: "local",
  label: "Local to this site",
  kind: "check",
  hint: "An export leaves it out.",
};

/** The error codes of a field that holds subscriptions, and the hint of one that holds a secret. */
export const SUBSCRIPTION_CODES = ["invalid-subscription", "unsupported-subscription"];
export const SECRET = "A saved secret shows as (secret), and stays if you leave that.";
