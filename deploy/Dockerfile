# From the root of a clone:
#   docker build -f deploy/Dockerfile -t tierkv .                      The daemon
#   docker build -f deploy/Dockerfile -t tierkv-vllm --target vllm .   vLLM with the connector
ARG PYTHON_IMAGE=python:3.12-slim
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY pyproject.toml setup.py README.md LICENSE ./
COPY tierkv tierkv
COPY connector connector
COPY service service
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM ${VLLM_IMAGE} AS vllm
COPY --from=wheel /wheels /wheels
RUN python3 -m pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda]"

FROM ${PYTHON_IMAGE} AS daemon
# The daemon never touches a GPU, so it can do without the gigabytes of CUDA in torch's usual build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /
RUN pip install --no-cache-dir --constraint /constraints.txt --index-url "${TORCH_INDEX}" torch
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[service,encryption,s3,valkey]" \
    && useradd --uid 10001 --user-group --no-create-home tierkv
ENV NUMBA_CACHE_DIR=/tmp/numba
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["tierkv"]
CMD ["serve"]
