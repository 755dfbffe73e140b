# A tag such as v0.1.0 gives a draft release with binaries. Started by hand, it only builds them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # A binary needs a glibc no older than the one that it was built with: here 2.36.
    container: rust:1.95-bookworm
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: cargo install --locked --path . --root installed
        env:
          # jemalloc refuses to start on pages larger than it was built for, and ARM kernels use up to 64 KB.
          JEMALLOC_SYS_WITH_LG_PAGE: ${{ runner.arch == 'ARM64' && 16 || 12 }}
      - name: The tag is the crate's version
        if: github.ref_type == 'tag'
        run: test "$(installed/bin/optail --version)" = "optail ${GITHUB_REF_NAME#v}"
      - name: Make the archive
        run: |
          name="$(installed/bin/optail --version | tr ' ' -)-$(uname -m)-linux"
          mkdir -p "$name/completions" dist
          install --strip installed/bin/optail "$name"
          cp -r CHANGELOG.md LICENSE README.md config docs "$name"
          "$name/optail" completions bash > "$name/completions/optail.bash"
          "$name/optail" completions zsh > "$name/completions/_optail"
          "$name/optail" completions fish > "$name/completions/optail.fish"
          tar --create --gzip --file "dist/$name.tar.gz" "$name"
      - uses: actions/upload-artifact@v6
        with:
          name: optail-${{ runner.arch }}
          path: dist
          if-no-files-found: error

  draft:
    if: github.event_name == 'push'
    needs: [ci, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: optail-*
          merge-multiple: true
      - run: sha256sum -- *.tar.gz > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes -- *.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
