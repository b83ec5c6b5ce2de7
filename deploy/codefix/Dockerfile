# From the repository's root:
#   docker build -f deploy/codefix/Dockerfile -t redink-codefix .
#   docker run --init -e REDINK_TOKEN -p 8000:8000 redink-codefix
FROM python:3.11-slim

WORKDIR /app
COPY pyproject.toml constraints.txt README.md ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt ".[openenv]" && useradd --create-home --uid 1000 redink

USER redink
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/health')"]
# It does not start without REDINK_TOKEN. Arguments of `docker run` are passed on, such as --sessions 16.
ENTRYPOINT ["redink", "serve", "codefix", "--host", "0.0.0.0", "--port", "8000"]
