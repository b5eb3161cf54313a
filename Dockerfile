# docker build --tag draftmesh:0.2.0 .
# docker build --tag draftmesh:0.2.0-cuda --build-arg VARIANT=cuda .
ARG VARIANT=cpu

FROM python:3.11-slim-bookworm AS cpu

# FlashInfer and Triton compile kernels at run time. nvcc must be of the CUDA that torch is built for.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM ${VARIANT} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python3 -m venv /opt/draftmesh
ENV PATH=/opt/draftmesh/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt .
ARG VARIANT
RUN case "$VARIANT" in \
      cpu) pip install --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch ;; \
      cuda) pip install --constraint constraints.txt torch ;; \
      *) echo "VARIANT is cpu or cuda" >&2; exit 1 ;; \
    esac
COPY . .
RUN pip install --constraint constraints.txt ".$([ "$VARIANT" = cpu ] || echo '[cuda]')"

FROM ${VARIANT}
RUN useradd --uid 65532 --user-group --no-create-home --home-dir /tmp draftmesh \
    && install --directory --owner draftmesh /models
COPY --from=build /opt/draftmesh /opt/draftmesh
# USER and HOME serve a user id that the image does not know. Compiled kernels are kept under HOME.
ENV PATH=/opt/draftmesh/bin:$PATH HF_HOME=/models HOME=/tmp USER=draftmesh
USER 65532
EXPOSE 8000 50051
ENTRYPOINT ["draftmesh"]
CMD ["--help"]
