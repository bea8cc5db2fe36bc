FROM python:3.14-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY pyproject.toml README.md ./
COPY app app
COPY connector connector
COPY migrations migrations
RUN UV_PROJECT_ENVIRONMENT=/opt/evalr uv sync --no-dev --no-editable --compile-bytecode --no-cache

FROM python:3.14-slim
RUN useradd --system --uid 10001 evalr && install -d -o evalr -m 700 /data
COPY --from=build /opt/evalr /opt/evalr
ENV PATH=/opt/evalr/bin:$PATH EVALR_DATA_DIR=/data
USER evalr
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=8s --start-period=30s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/readyz', trust_env=False).raise_for_status()"]
ENTRYPOINT ["evalr-server"]
CMD ["serve", "--host", "0.0.0.0"]
