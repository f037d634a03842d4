name: Checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      gpu:
        description: Also run the gpu session, on a self-hosted runner with two GPUs and the label gpu
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}-${{ github.event_name }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - id: list
        name: List the default sessions, hosts, variants, and those of lowest
        shell: bash
        run: |
          sessions=$( (uvx nox --list --json && uvx nox --list --json --sessions hosts variants lowest) | jq -cs 'add | map(.session)')
          echo "sessions=$sessions" >> "$GITHUB_OUTPUT"

  session:
    name: ${{ matrix.session }}
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.list.outputs.sessions) }}
    steps:
      - name: Make room for torch and vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false # Fetching torch again is as quick as restoring it.
      - name: Install the tests' programs, and allow the namespaces that Chromium and bubblewrap use
        run: |
          .ci/programs
          sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: ./run nox --sessions "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

  # Only by hand, so that no pull request runs code on that machine.
  gpu:
    if: inputs.gpu
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: ./run nox --sessions gpu
