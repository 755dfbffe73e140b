# From the root of the repository: docker build --file docker/Dockerfile --tag optail .

FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
# jemalloc refuses to start on pages larger than it was built for, and ARM kernels use up to 64 KB.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    if [ "$(uname -m)" = aarch64 ]; then export JEMALLOC_SYS_WITH_LG_PAGE=16; fi \
    && cargo install --locked --path . --root /out \
    && strip /out/bin/optail \
    && cp --dereference /usr/lib/*-linux-gnu/libz.so.1 /out/ \
    && mkdir /out/state

# glibc, OpenSSL and CA certificates, with no shell. It must be the same Debian release as above.
FROM gcr.io/distroless/cc-debian13:nonroot
LABEL org.opencontainers.image.title="optail" \
      org.opencontainers.image.description="Change data capture for MongoDB" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /out/bin/optail /usr/local/bin/
COPY --from=build /out/libz.so.1 /usr/lib/
COPY LICENSE /usr/share/doc/optail/
# A new named volume takes its owner from this directory.
COPY --from=build --chown=65532:65532 /out/state /var/lib/optail
# By number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# Fails the build if the base image lacks a library.
RUN ["/usr/local/bin/optail", "--version"]
# The root may be read-only, and sweeps and `optail verify` sort on disk.
ENV OPTAIL_STATE_DIR=/var/lib/optail TMPDIR=/var/lib/optail
VOLUME /var/lib/optail
ENTRYPOINT ["/usr/local/bin/optail"]
CMD ["run"]
