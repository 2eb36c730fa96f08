"""SEMP's errors, and the SEMP status for each of MeshMQ's error codes."""

from meshmq.errors import MeshMQError, Problem, invalid, quoted

_UNCHANGED = "Nothing was changed."
_NUMBERS = {
    "FAIL": 2,
    "NOT_FOUND": 6,
    "ALREADY_EXISTS": 10,
    "INVALID_PARAMETER": 11,
    "NOT_SUPPORTED": 14,
    "PARSE_ERROR": 27,
    "UNAUTHORIZED": 72,
    "NOT_ALLOWED": 89,
    "MISSING_PARAMETER": 228,
    "INVALID_PATH": 535,
}
_STATUS_BY_CODE = {
    "login-failed": "UNAUTHORIZED",
    "not-authorized": "UNAUTHORIZED",
    "not-found": "INVALID_PATH",
    "method-not-allowed": "NOT_SUPPORTED",
    "already-exists": "ALREADY_EXISTS",
    "missing-attribute": "MISSING_PARAMETER",
    "invalid-json": "PARSE_ERROR",
    "invalid-body": "PARSE_ERROR",
    "body-too-large": "PARSE_ERROR",
    "not-allowed": "NOT_ALLOWED",
}


def translated(code: str, http_status: int) -> tuple[int, int, str]:
    """Return the HTTP status, and SEMP's error number and name.

    SEMP's clients distinguish only the HTTP statuses 400, 401 and 500.
    """
    if code in _STATUS_BY_CODE:
        status = _STATUS_BY_CODE[code]
    elif code.endswith("-not-found"):
        status = "NOT_FOUND"
    elif code.startswith("unsupported-"):
        status = "NOT_SUPPORTED"
    elif code.startswith("invalid-"):
        status = "INVALID_PARAMETER"
    elif http_status < 500:
        status = "NOT_ALLOWED"
    else:
        return 500, _NUMBERS["FAIL"], "FAIL"
    return 401 if code == "login-failed" else 400, _NUMBERS[status], status


def not_found(key: str, name: str) -> MeshMQError:
    message = f"Could not find match for {key} {quoted(name)}. {_UNCHANGED}"
    return MeshMQError(Problem("object-not-found", message))


def already_exists(key: str, name: str) -> MeshMQError:
    message = f"One with {key} {quoted(name)} already exists. {_UNCHANGED}"
    return MeshMQError(Problem("already-exists", message))


def missing(attribute: str) -> MeshMQError:
    return MeshMQError(Problem("missing-attribute", f"{attribute} is needed. {_UNCHANGED}"))


def bad_value(attribute: str, remedy: str) -> MeshMQError:
    """The message never repeats the value, which may be a secret."""
    return invalid("attribute", f"{attribute} cannot have that value. {_UNCHANGED}", remedy)


def unsupported(attribute: str, remedy: str) -> MeshMQError:
    message = f"MeshMQ cannot honour that value of {attribute}. {_UNCHANGED}"
    return MeshMQError(Problem("unsupported-attribute", message, remedy))


def absent(collection: str, remedy: str) -> MeshMQError:
    message = f"MeshMQ has no {collection}. {_UNCHANGED}"
    return MeshMQError(Problem("unsupported-object", message, remedy))


def not_allowed(reason: str, remedy: str = "") -> MeshMQError:
    return MeshMQError(Problem("not-allowed", f"{reason} {_UNCHANGED}", remedy))


def bad_path(level: str, known: list[str]) -> MeshMQError:
    remedy = f"Here there is only {', '.join(known)}." if known else "In a name, write '/' as %2F."
    return MeshMQError(Problem("not-found", f"MeshMQ has no {quoted(level)} at this path.", remedy))


def bad_method(method: str, allowed: list[str]) -> MeshMQError:
    message = f"This path does not take {method}. {_UNCHANGED}"
    return MeshMQError(Problem("method-not-allowed", message, f"Use {', '.join(allowed)}."))
