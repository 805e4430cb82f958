# Any image with Python 3.14, its venv module and a user 65534.
ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

# The CPU build of torch is a tenth of the size. docker-compose.gpu.yml picks a CUDA build.
ARG TORCH=torch==2.16.0
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu

ENV PATH=/opt/mocodad/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN python3 -m venv /opt/mocodad \
    && pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH"

# The compose file's `cameras` adds an estimator, and the Debian packages that OpenCV needs.
ARG EXTRAS=mqtt
ARG PACKAGES=
RUN [ -z "$PACKAGES" ] || (apt-get update && apt-get install -y --no-install-recommends $PACKAGES \
    && rm -r /var/lib/apt/lists/*)

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY model /src/model
COPY service /src/service
RUN grep -v '^torch==' /src/constraints.txt > /src/pins.txt \
    && pip install --constraint /src/pins.txt "/src[$EXTRAS]" \
    && rm -r /src \
    && install -d -o 65534 -g 65534 /data /var/cache/mocodad

# The GPU build of ONNX Runtime has the same modules as the CPU build, so it must replace it.
ARG ONNXRUNTIME=
RUN [ -z "$ONNXRUNTIME" ] || (pip uninstall --yes onnxruntime && pip install "$ONNXRUNTIME")

# Prometheus's image runs as this user too, so it can read the token while no other user can.
USER 65534:65534
ENV MOCODAD_HOST=0.0.0.0 MOCODAD_PORT=8000 MOCODAD_DATA_DIR=/data NUMBA_CACHE_DIR=/var/cache/mocodad \
    TRITON_CACHE_DIR=/tmp/triton
# Compiles the loops for this processor. Another model of processor compiles them at start.
RUN python -c "from mocodad import Detector; Detector.load(device='cpu').warm_up(); \
from mocodad.incidents.warm_up import load_stream_kernels; load_stream_kernels()"
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=180s CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['MOCODAD_PORT'])); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["mocodad"]
CMD ["serve"]
