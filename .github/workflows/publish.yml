# Tests every change. A tag v*, or a run started by hand on main, then publishes. docs/publishing.md has the one-time set-up.
name: Test and publish

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make lint
      - run: make test

  publish:
    needs: test
    if: github.ref_type == 'tag' || (github.event_name == 'workflow_dispatch' && github.ref_name == 'main')
    runs-on: ubuntu-latest
    timeout-minutes: 150
    concurrency: publish
    env:
      KERNEL_REPO_ID: ${{ vars.KERNEL_REPO_ID }}
    steps:
      - uses: actions/checkout@v4
      - name: Check the set-up
        id: setup
        env:
          HAS_TOKEN: ${{ secrets.HF_TOKEN != '' }}
        run: |
          fail() { echo "::error::$1; see docs/publishing.md"; exit 1; }
          [[ $KERNEL_REPO_ID =~ ^[[:alnum:]_.-]+/[[:alnum:]_.-]+$ ]] || fail "Set the variable KERNEL_REPO_ID to org/name"
          [[ $HAS_TOKEN == true ]] || fail "Set the secret HF_TOKEN"
          [[ -f flake.lock ]] || fail "Commit a flake.lock"
          echo "namespace=${KERNEL_REPO_ID%/*}" >> "$GITHUB_OUTPUT"
      - name: Build, test the build and upload it
        uses: huggingface/kernel-builder-job@main
        with:
          token: ${{ secrets.HF_TOKEN }}
          namespace: ${{ steps.setup.outputs.namespace }}
          timeout: "7200"
          script: |
            set +x -eu  # The container would trace the token into its log.
            git clone "${{ github.server_url }}/${{ github.repository }}" source
            cd source
            git checkout "${{ github.sha }}"
            # The builder fills CARD.md from this name, and marks a build from an edited tree as dirty.
            printf '\n[general.hub]\nrepo-id = "%s"\n' "${{ vars.KERNEL_REPO_ID }}" >> build.toml
            git -c user.name=publish -c user.email=publish@localhost commit --all --message "Name the Hub repository"
            nix run .#ci-test
            HF_TOKEN="${{ secrets.HF_TOKEN }}" nix run github:huggingface/kernels#kernel-builder -- \
              build-and-upload --repo-id "${{ vars.KERNEL_REPO_ID }}"
