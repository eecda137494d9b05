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
    timeout-minutes: 360
    concurrency: publish
    steps:
      - uses: actions/checkout@v4
      - name: Check the set-up
        env:
          HAS_TOKEN: ${{ secrets.HF_TOKEN != '' }}
        # A build records its commit and build.toml's `source`, so people must be able to fetch the one from the other.
        shell: python
        run: |
          import os, pathlib, re, tomllib

          general = tomllib.loads(pathlib.Path("build.toml").read_text())["general"]
          repo_id = general.get("hub", {}).get("repo-id", "")
          source = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}"
          steps = {
              f'Commit source = "{source}" in build.toml': general.get("source") in (source, f"{source}.git"),
              'Commit repo-id = "org/name" in build.toml': re.fullmatch(r"[\w.-]+/[\w.-]+", repo_id),
              "Set the secret HF_TOKEN": os.environ["HAS_TOKEN"] == "true",
              "Commit a flake.lock": pathlib.Path("flake.lock").is_file(),
          }
          for step, is_done in steps.items():
              if not is_done:
                  print(f"::error::{step}; see docs/publishing.md")
          if not all(steps.values()):
              raise SystemExit(1)
          with open(os.environ["GITHUB_ENV"], "a") as variables:
              print(f"KERNEL_REPO_ID={repo_id}", file=variables)
      # This action cannot give its job a secret or a time limit, so we take only its image and start the job with `hf`.
      - uses: actions/checkout@v4
        with:
          repository: huggingface/kernel-builder-job
          ref: main
          path: kernel-builder-job
      - name: Find the builder's image and install hf
        run: |
          image=$(yq --exit-status .inputs.image.default kernel-builder-job/action.yml)
          echo "IMAGE=$image" >> "$GITHUB_ENV"
          pipx install huggingface_hub==2.8.0
      - name: Build, test the build and upload it
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          # The job's record shows this script and its variables, but not its secrets.
          SCRIPT: |
            set -eu
            export NIX_CONFIG='accept-flake-config = true
            sandbox = true'
            git clone "$SOURCE_URL" /tmp/source
            cd /tmp/source
            git checkout "$SOURCE_COMMIT"
            env -u HF_TOKEN nix run --max-jobs 4 --cores 8 .#ci-test
            nix run github:huggingface/kernels#kernel-builder -- \
              build-and-upload --max-jobs 4 --cores 8 --repo-id "$KERNEL_REPO_ID"
        # The builder's guide calls for this flavor and for six hours. GitHub stops this workflow's job at six, so the
        # build gets a little less.
        run: |
          hf jobs run --namespace "${KERNEL_REPO_ID%/*}" --flavor cpu-xl --timeout 345m --secrets HF_TOKEN \
            --env "KERNEL_REPO_ID=$KERNEL_REPO_ID" --env "SOURCE_URL=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --env "SOURCE_COMMIT=$GITHUB_SHA" "$IMAGE" -- sh -c "$SCRIPT"
