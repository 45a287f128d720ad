"""The server's app as a Ray Serve deployment."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from foretell.cluster.session import Cluster
from foretell.core.errors import explained

_NAME = "foretell"


def serve_replicas(
    cluster: Cluster,
    build_app: Callable[[], Any],
    address: tuple[str, int],
    max_queue: int,
    on_ready: Callable[[], None],
) -> None:
    """Until SIGTERM or Ctrl-C. Each replica calls `build_app`, and Ray replaces one that dies."""
    with cluster.joined():
        from ray import serve

        deployment = serve.deployment(
            name=_NAME,
            num_replicas=cluster.replicas,
            ray_actor_options={"num_cpus": cluster.cpus, "num_gpus": cluster.gpus},
            max_ongoing_requests=2 * max_queue,  # so that the app's own 429 comes first
            graceful_shutdown_timeout_s=600,
        )(serve.ingress(lambda: build_app())())  # which takes only a plain function for a builder
        try:
            with explained("the replicas did not start"):
                serve.start(http_options={"host": address[0], "port": address[1]})
                serve.run(deployment.bind(), name=_NAME)
            stop = threading.Event()
            signal.signal(signal.SIGTERM, lambda *_: stop.set())
            on_ready()
            stop.wait()
        finally:
            serve.delete(_NAME)
