# From the root of the repository: docker build -f deploy/Dockerfile -t meshmq .
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
RUN command -v gcc || { apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends gcc libc6-dev; }
# With 1, the build fails if it cannot compile, so that nobody gets a slower image unawares. With 0,
# nothing is compiled.
ARG MESHMQ_COMPILE=1
COPY . /source
RUN python3 -m venv --without-pip /opt/meshmq \
    && python3 -m pip --python /opt/meshmq/bin/python install --no-cache-dir \
        --constraint /source/constraints.txt /source

FROM ${BASE_IMAGE}
# A new volume gets the owner of the folder on which it is mounted.
RUN useradd --uid 10001 --user-group --no-create-home meshmq \
    && install -d -o meshmq -g meshmq /var/lib/meshmq /etc/meshmq
COPY --from=build /opt/meshmq /opt/meshmq
COPY deploy/healthcheck.py /opt/meshmq/healthcheck.py
ENV PATH=/opt/meshmq/bin:$PATH MESHMQ_HOST=0.0.0.0 MESHMQ_DATA=/var/lib/meshmq
USER 10001:10001
VOLUME /var/lib/meshmq
EXPOSE 1883 5550 5551 5672 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-I", "-S", "/opt/meshmq/healthcheck.py"]
ENTRYPOINT ["meshmq"]
CMD ["serve"]
