# docker build --target serving  .    the service, without torch
# docker build --target training .    every command, with a CPU build of torch

FROM python:3.14-slim AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.14-slim AS training
ENV PYTHONUNBUFFERED=1 RANKD_MODELS=/data/models_store RANKD_STATE=/data/state
# LightGBM needs the system's OpenMP library.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheel /wheel
# PyPI's torch for Linux brings several GB of CUDA libraries; uv can fetch PyTorch's own CPU build instead.
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --torch-backend cpu "$(ls /wheel/*.whl)[train,s3]" \
    && pip uninstall --yes uv \
    && useradd --uid 10001 --create-home rankd && install -d -o rankd /data /data/site
USER 10001
WORKDIR /data
ENTRYPOINT ["rankd"]
CMD ["train"]

FROM python:3.14-slim AS serving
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
