# docker build -t hpcenergy . && docker run --rm hpcenergy
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# libdw1 is elfutils' unwinder, which hpcenergy loads to name the callers of functions.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc libc6-dev libdw1 make python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*

# Nothing in hpcenergy needs root.
RUN useradd --create-home demo
COPY --chown=demo:demo . /home/demo/hpcenergy
USER demo
WORKDIR /home/demo/hpcenergy

RUN PIP_NO_CACHE_DIR=1 make install
ENV PATH=/home/demo/hpcenergy/.venv/bin:$PATH

CMD ["make", "demo"]
