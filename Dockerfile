# Two targets: `cpu`, the default, which has no torch, and `cuda`.
# BASE must be Debian or Ubuntu with Python 3.14 and its venv module.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS cpu-build
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY deploy/requirements-cpu.txt ./
RUN python3.14 -m venv /opt/convserve \
    && /opt/convserve/bin/pip install --no-deps -r requirements-cpu.txt
# Python never loads ONNX Runtime's C library, its model tools or NumPy's tests: 60 MB.
RUN rm -r /opt/convserve/lib/*/site-packages/onnxruntime/capi/libonnxruntime.so* \
        /opt/convserve/lib/*/site-packages/onnxruntime/quantization \
        /opt/convserve/lib/*/site-packages/onnxruntime/tools \
        /opt/convserve/lib/*/site-packages/onnxruntime/transformers \
        /opt/convserve/lib/*/site-packages/numpy/*/tests
COPY pyproject.toml README.md LICENSE ./
COPY service service
COPY model_store model_store
RUN /opt/convserve/bin/pip install --no-deps . \
    && /opt/convserve/bin/pip uninstall -y pip

FROM cpu-build AS cuda-build
COPY deploy/requirements-cuda.txt ./
# torch's wheels include the CUDA libraries; the host provides only the driver.
RUN /opt/convserve/bin/python -m ensurepip \
    && /opt/convserve/bin/python -m pip install --no-deps -r requirements-cuda.txt

FROM ${BASE} AS system
RUN rm -rf /usr/share/locale /usr/share/man /var/cache/* /var/lib/apt/lists/* \
    && find /usr/share/doc -type f ! -name copyright -delete

# Flatten the layers: deleting files from a base image's layers does not reduce its size.
FROM scratch AS runtime
# hadolint ignore=DL3067
COPY --from=system / /
ENV PATH=/opt/convserve/bin:/usr/local/bin:/usr/bin:/bin LANG=C.UTF-8
ENV CONVSERVE_HOST=0.0.0.0 CONVSERVE_PORT=8000
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=3s --start-period=30s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', os.environ['CONVSERVE_PORT']); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["convserve"]
CMD ["serve"]

FROM runtime AS cuda
ENV CONVSERVE_DEVICE=cuda NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver's libraries here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=cuda-build /opt/convserve /opt/convserve

FROM runtime AS cpu
COPY --from=cpu-build /opt/convserve /opt/convserve
