"""Comparing large documents."""


def differences(then, now, path="", *, may_gain_keys=False):
    """Name each place where two documents differ, which says far more than a failed `==`."""
    if isinstance(then, dict) and isinstance(now, dict):
        pairs = [(key, then[key], now.get(key, "nothing")) for key in then]
        pairs += [(key, "nothing", now[key]) for key in now if not (may_gain_keys or key in then)]
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        pairs = zip(range(len(then)), then, now, strict=True)
    else:
        return [] if then == now else [f"{path} was {then!r:.300}, and is {now!r:.300}"]
    return [
        difference
        for key, old, new in pairs
        for difference in differences(old, new, f"{path}/{key}", may_gain_keys=may_gain_keys)
    ]
