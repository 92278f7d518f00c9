# The benchmark and the GPU tests in a CUDA environment; see docs/docker.md. From the root:
#
#   docker build -f docker/Dockerfile -t gpusmo .
#   docker run --gpus all -v gpusmo-cache:/cache -v gpusmo-data:/data \
#     -v gpusmo-results:/results gpusmo

# CuPy's wheels bring the CUDA libraries, so a plain Python image gives what pip users get.
# cuML needs numba-cuda, which has no build for Python 3.15, so CUML selects the base image.
ARG CUML=0
ARG BASE=python-cuml-${CUML}
FROM python:3.15-slim-bookworm AS python-cuml-0
FROM python:3.14-slim-bookworm AS python-cuml-1

FROM ${BASE}
ARG CUDA=12
ARG CUML

# Some hosts, such as GKE, only mount the driver at /usr/local/nvidia, and rely on these paths.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    GPUSMO_DATA=/data \
    CUPY_CACHE_DIR=/cache/cupy \
    NUMBA_CACHE_DIR=/cache/numba \
    PYTHONUNBUFFERED=1

# The dependencies come before the source, so that an edit does not download them again.
# Any user may write to the volumes, for `docker run --user`.
COPY docker/constraints /src/constraints
RUN case "${CUDA},${CUML}" in \
        1[23],0) pins="cuda${CUDA}.txt" ;; \
        1[23],1) pins="cuda${CUDA}-cuml.txt" ;; \
        *) echo "CUDA is 12 or 13 and CUML is 0 or 1; got ${CUDA} and ${CUML}." >&2; exit 2 ;; \
    esac \
    && python -m pip install --no-cache-dir --no-deps -r "/src/constraints/${pins}" \
    && useradd --create-home --uid 1000 gpusmo \
    && install -d -o gpusmo -g gpusmo -m 1777 /cache /data /results /app

# The source is kept apart from the working folder, so that the installed package is what runs.
COPY pyproject.toml README.md LICENSE /src/
COPY gpusmo /src/gpusmo
RUN python -m pip install --no-cache-dir --no-deps --no-build-isolation /src \
    && python -m pip check

COPY pyproject.toml /app/
COPY bench /app/bench
COPY tests /app/tests
COPY docker/entrypoint.sh /usr/local/bin/entrypoint
WORKDIR /app
USER gpusmo
VOLUME ["/cache", "/data", "/results"]
ENTRYPOINT ["entrypoint"]
CMD ["bench"]
