# See docs/operations.md. torch brings CUDA and NVRTC, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim

# For an older driver, name a torch that was built for it, such as torch==2.11.0.
ARG TORCH="torch>=2.11,<2.15"
RUN pip install --no-cache-dir "$TORCH"

COPY . /tmp/source
RUN pip install --no-cache-dir /tmp/source \
    && rm -r /tmp/source \
    && useradd --uid 1000 --create-home autodeploy \
    && install --directory --owner autodeploy /cache

# Downloads, traced graphs and compiled kernels. Keep the volume, and the next start is quick.
ENV HF_HOME=/cache/huggingface AUTODEPLOY_CACHE=/cache/autodeploy
VOLUME /cache
USER 1000
WORKDIR /home/autodeploy
EXPOSE 8000
ENTRYPOINT ["autodeploy"]
CMD ["--help"]
