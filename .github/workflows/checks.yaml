name: Checks
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read}

jobs:
  checks:
    runs-on: ubuntu-24.04 # It comes with Helm, and with conda to fetch RabbitMQ.
    timeout-minutes: 60
    strategy:
      matrix: {python: ["3.11", "3.13"]}
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0} # The upgrade test builds an earlier release from the history.
      - uses: actions/setup-python@v5
        with: {python-version: "${{ matrix.python }}"}
      - run: .ci/run

  containers:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make test-containers

  kubernetes:
    runs-on: ubuntu-24.04 # And with kind and kubectl.
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: kind create cluster --wait 3m
      - run: make test-k8s IMAGE_LOADER="kind load docker-image"
