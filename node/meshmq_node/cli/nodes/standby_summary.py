"""Says in a few sentences how a site's standby is."""

from meshmq_node.cluster.standby.problems import PRIMARY_UNREACHABLE
from meshmq_node.tools.api_client import Document

_CONDITIONS = {
    "joining": "is still catching up",
    "following": "is following",
    "out-of-reach": "is out of reach",
    "promoting": "is being promoted",
    "no-leader": "has no leader to follow",
}


def summary(view: Document) -> str:
    if view["state"] == "none":
        return f"The site has no standby. The mode is {view['mode']}."
    said = f"The standby {_CONDITIONS[view['state']]}, in {view['mode']} mode."
    if view["lag_entries"] is not None:
        entries = "entry" if view["lag_entries"] == 1 else "entries"
        said += f" Its lag is {view['lag_entries']:,} {entries}, or {view['lag_seconds']:,.1f} s."
    elif view["leader_heard_seconds"] is not None:
        said += f" A leader was last heard {view['leader_heard_seconds']:,.0f} s ago."
    is_counted = any(node["caught_up"] for node in view["nodes"])
    if (view["state"], view["mode"]) == ("out-of-reach", "sync") and is_counted:
        said += " Publishers are refused until it returns. If you are sure that it has not been "
        said += "promoted, `meshmq standby mode async` goes on without it."
    elif view["state"] == "no-leader":
        said += f" {PRIMARY_UNREACHABLE.remedy}"
    return said
