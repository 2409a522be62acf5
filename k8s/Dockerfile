# Adds launchpad to an image that has PyTorch and Python 3.7 or newer. From the checkout's root:
#
#   docker build -f k8s/Dockerfile --build-arg BASE=YOUR_PYTORCH_IMAGE -t YOUR_IMAGE .
#
# The launcher gets a Python 3.15 environment of its own, without torch. Jobs use the image's Python.
ARG BASE
ARG UV_IMAGE=astral/uv:latest
FROM ${UV_IMAGE} AS uv
FROM ${BASE}

USER root
COPY --from=uv /uv /tmp/launchpad/bin/
COPY pyproject.toml README.md k8s/install /tmp/launchpad/
COPY launchpad /tmp/launchpad/launchpad
COPY templates /tmp/launchpad/templates
COPY wheel_root /tmp/launchpad/wheel_root
RUN PATH=/tmp/launchpad/bin:$PATH sh /tmp/launchpad/install /tmp/launchpad /opt/launchpad /usr/local/bin \
    && rm -r /tmp/launchpad

# Pods run as this user, so check that it can run both.
USER 1000:1000
RUN launchpad --version && HOME=/tmp USER=launchpad python3 -c "import torch"
