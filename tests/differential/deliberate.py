"""Where MeshMQ differs from RabbitMQ on purpose."""

DELIBERATE = []


def shown_by(operation, picture):
    return next((each for each in DELIBERATE if each.shows(operation, picture)), None)


def comparable(seen):
    return seen
