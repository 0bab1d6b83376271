# Build from the top of the checkout: docker build -f docker/Dockerfile -t adflow .
# BASE may be any image in which `python` is 3.11 to 3.14, with venv.
ARG BASE=python:3.13-slim
FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY adflow adflow
COPY tables tables
RUN python -m venv /opt/adflow && /opt/adflow/bin/pip install --no-cache-dir '.[all]'

FROM ${BASE}
RUN useradd --uid 10001 --no-create-home adflow && install -d -o adflow /data
COPY --from=build /opt/adflow /opt/adflow
ENV PATH=/opt/adflow/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 6066
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:6066/healthz', timeout=5)"]
# Workers reach each other by host name. On this address adflow needs ADFLOW_API_TOKEN.
CMD ["sh", "-c", "exec faust -A adflow --datadir /data worker --web-bind 0.0.0.0 --web-host \"$(hostname)\""]
