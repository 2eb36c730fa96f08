"""Keeps a node from dialling what schemathesis invents: all addresses become the test's own."""

import os
import re
import zlib

import schemathesis


def pinned(value, key=""):
    if key == "addresses" and isinstance(value, list):
        return [os.environ["SINK"] if isinstance(each, str) else each for each in value]
    if key.endswith("url") and isinstance(value, str):
        return f"http://{os.environ['SINK']}/"
    if isinstance(value, dict):
        return {name: pinned(each, str(name)) for name, each in value.items()}
    return [pinned(each) for each in value] if isinstance(value, list) else value


@schemathesis.hook
def before_call(context, case, kwargs):
    # Left to itself, it would hardly get past "not found". Deletions are spared, to keep it so.
    if zlib.crc32(ascii((case.path_parameters, case.query)).encode()) % 4:
        case.query = {key: value for key, value in (case.query or {}).items() if key != "tenant"}
        if case.method.upper() != "DELETE":
            known = {"message": os.environ["MESSAGE"]}
            case.path_parameters = {key: known.get(key, "0") for key in case.path_parameters or {}}
    if isinstance(case.body, dict | list):
        case.body = pinned(case.body)
    elif re.search("addresses|url", repr(case.body)):
        case.body = b"{"
