# The demo's services. None is changed or configured for profiling.
ARG PYTHON_IMAGE=python:3.13-slim
ARG RUBY_IMAGE=ruby:3.4-slim

FROM scratch AS search
COPY search /
USER 65534
CMD ["/search"]

FROM scratch AS thumbnails
COPY thumbnails /
USER 65534
CMD ["/thumbnails"]

FROM ${RUBY_IMAGE} AS cart
COPY cart.rb /app/
USER 65534
CMD ["ruby", "--disable-gems", "/app/cart.rb"]

FROM ${PYTHON_IMAGE} AS orders
COPY orders.py shoppers.py /app/
USER 65534
CMD ["python3", "/app/orders.py"]
