# From the repository's root: docker build -f examples/service/Dockerfile -t classifier .
FROM rust:1.91-trixie AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends elixir erlang-dev erlang-nox nasm \
    && rm -rf /var/lib/apt/lists/*
COPY --from=ghcr.io/astral-sh/uv:0.14.0 /uv /usr/local/bin/uv
ENV LANG=C.UTF-8 MIX_ENV=prod
RUN mix local.hex --force && mix local.rebar --force

COPY . /gpu_mat
WORKDIR /gpu_mat/examples/service
RUN --mount=type=cache,target=/root/.cache/uv \
    --mount=type=cache,target=/gpu_mat/target \
    mix deps.get && mix release --path /app

# The release has Erlang, Python and PyTorch's CUDA libraries. The driver comes from the host.
FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends libsctp1 libssl3t64 libstdc++6 libtinfo6 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --create-home classifier
COPY --from=build /app /app

# `compute` is CUDA. `video` is NVDEC's library, which NVIDIA's runtime leaves out by default.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
ENV LANG=C.UTF-8 BIND=0.0.0.0 MODEL=/model
USER classifier
EXPOSE 4000
CMD ["/app/bin/service", "start"]
