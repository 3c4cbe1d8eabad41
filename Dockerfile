FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p tidegate-cli --features temporal

FROM debian:bookworm-slim
# The roots that providers' certificates are checked against.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/tidegate /usr/local/bin/
RUN install -d -o 10001 -g 10001 /var/lib/tidegate
# The data directory is /var/lib/tidegate, and nothing is written outside it.
ENV HOME=/var/lib/tidegate XDG_DATA_HOME=/var/lib
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /var/lib/tidegate
EXPOSE 8787
ENTRYPOINT ["tidegate"]
CMD ["serve", "--listen", "0.0.0.0:8787"]
