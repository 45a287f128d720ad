FROM python:3.13 AS build
COPY . /source
RUN python -m venv /opt/foretell && /opt/foretell/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/foretell /opt/foretell
RUN useradd --create-home foretell && install -d -o foretell /models
USER foretell
ENV PATH=/opt/foretell/bin:$PATH HF_HOME=/models/huggingface XDG_CACHE_HOME=/models/cache
VOLUME /models
EXPOSE 8000
# It listens on every interface, so it does not start without a key.
ENTRYPOINT ["sh", "-c", ": ${FORETELL_API_KEY:?give the server a key}; exec foretell serve --host 0.0.0.0 \"$@\"", "foretell"]
