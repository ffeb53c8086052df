# docker build --target serving  .    the service, without torch
# docker build --target training .    every command, with a CPU build of torch

FROM python:3.12-slim AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

# PyPI's torch for Linux brings several GB of CUDA libraries; conda-forge has a CPU build.
FROM mambaorg/micromamba:2 AS training
USER root
ENV PATH=/opt/conda/bin:$PATH PYTHONUNBUFFERED=1 RANKD_MODELS=/data/models_store RANKD_STATE=/data/state
RUN micromamba install --yes --name base --channel conda-forge python=3.12 pip pytorch-cpu=2.13.0 \
    && micromamba clean --all --yes
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir "$(ls /wheel/*.whl)[train,s3]" \
    && useradd --uid 10001 --create-home rankd && install -d -o rankd /data /data/site
USER 10001
WORKDIR /data
ENTRYPOINT ["rankd"]
CMD ["train"]

FROM python:3.12-slim AS serving
ENV PYTHONUNBUFFERED=1 RANKD_MODELS=/data/models_store
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir "$(ls /wheel/*.whl)[s3]" \
    && useradd --uid 10001 --create-home rankd && install -d -o rankd /data /data/site
USER 10001
WORKDIR /data
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
ENTRYPOINT ["rankd"]
CMD ["serve", "--host", "0.0.0.0"]
