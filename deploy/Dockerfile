# Build from the top of the checkout: docker build -f deploy/Dockerfile -t replaysvc .
# Behind a proxy that re-signs TLS, add: --secret id=ca,src=CERTIFICATES.pem
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS dependencies
COPY deploy/requirements /requirements
# pip and the build backend get an environment of their own, which stays out of the image.
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && export PIP_NO_CACHE_DIR=1 PIP_REQUIRE_HASHES=1 PIP_ONLY_BINARY=:all: PIP_DISABLE_PIP_VERSION_CHECK=1 \
    && python3 -m venv /opt/build \
    && python3 -m venv --without-pip /opt/replaysvc \
    && /opt/build/bin/pip install -r /requirements/build.txt \
    && /opt/build/bin/pip --python /opt/replaysvc/bin/python install -r /requirements/server.txt \
    && /opt/build/bin/pip install --no-deps --target /opt/atari -r /requirements/examples.txt

FROM dependencies AS build
COPY . /source
# With no index, the install fails if the pins no longer satisfy pyproject.toml.
RUN cd /source \
    && /opt/build/bin/hatchling build --target wheel \
    && /opt/build/bin/pip --python /opt/replaysvc/bin/python install --no-index dist/*.whl \
    && cp deploy/healthcheck.py /opt/replaysvc/

FROM ${BASE_IMAGE} AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin replaysvc \
    && install -d -o 10001 -g 10001 /data
# OpenBLAS would start a thread for each of the host's cores, whatever the container's limit.
ENV PATH=/opt/replaysvc/bin:$PATH PYTHONUNBUFFERED=1 OPENBLAS_NUM_THREADS=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
COPY --from=build /opt/replaysvc /opt/replaysvc

# The actor and the learner of compose.yaml.
FROM runtime AS examples
COPY --from=build /opt/atari /opt/atari
COPY client /opt/examples
ENV PYTHONPATH=/opt/atari
WORKDIR /opt/examples
CMD ["python", "learner.py", "--help"]

FROM runtime AS server
ENV REPLAYSVC_DATA=/data REPLAYSVC_LISTEN=0.0.0.0:7411 REPLAYSVC_HEALTH=127.0.0.1:7413
VOLUME /data
EXPOSE 7411
# The start period covers the recovery of a large table.
HEALTHCHECK --interval=5s --timeout=10s --start-period=10m CMD ["python", "/opt/replaysvc/healthcheck.py"]
# No shell and no init: the server handles SIGTERM itself, and starts no other process.
ENTRYPOINT ["replaysvc"]
CMD ["serve"]
