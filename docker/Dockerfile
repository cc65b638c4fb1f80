# The targets `stacktap` and `otelcol-stacktap`. The context is a folder with both static binaries, which
# `make images` provides. Nothing runs in a build, so any architecture can be built on any other.
ARG CERTIFICATES_IMAGE=alpine:3.22
FROM ${CERTIFICATES_IMAGE} AS certificates

FROM scratch AS stacktap
LABEL org.opencontainers.image.title=stacktap org.opencontainers.image.licenses=Apache-2.0
COPY --from=certificates /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=certificates /tmp /tmp
COPY stacktap /usr/bin/
ENV PATH=/usr/bin
# No USER: a container's capabilities take effect only for root.
ENTRYPOINT ["stacktap"]
CMD ["run"]

FROM stacktap AS otelcol-stacktap
LABEL org.opencontainers.image.title=otelcol-stacktap
COPY otelcol-stacktap /usr/bin/
ENTRYPOINT ["otelcol-stacktap", "--feature-gates=+service.profilesSupport"]
CMD ["--config=/etc/otelcol/config.yaml"]
