# docker build -f deploy/Dockerfile --build-context project=PATH/TO/PROJECT .
FROM python:3.11-slim
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1

COPY pyproject.toml constraints.txt README.md LICENSE /counterfoil/
COPY src /counterfoil/src
RUN pip install --constraint /counterfoil/constraints.txt "/counterfoil[postgres,mcp]"

WORKDIR /project
# Keep .env out with a .dockerignore in the project.
COPY --from=project . .
RUN if [ -f requirements.txt ]; then pip install -r requirements.txt; fi

USER nobody
EXPOSE 8123
# In this form the command is process 1, and gets the SIGTERM on which it drains.
ENTRYPOINT ["counterfoil"]
CMD ["serve", "--host", "0.0.0.0"]
