name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        session: [tests, programs, lint, docs, package, downstream, oldest_frameworks, versions(oldest), versions(newest)]
        include:
          - { os: macos-latest, session: tests }
          - { os: macos-latest, session: programs }
          - { os: macos-latest, session: package }
          - { os: windows-latest, session: tests }
          - { os: windows-latest, session: programs }
          - { os: windows-latest, session: package }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: startsWith(matrix.session, 'versions')
      - run: python -m pip install -q nox
      - run: python -m nox -s "${{ matrix.session }}"
