"""The server's app as a Ray Serve deployment."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from foretell.cluster.session import Cluster
from foretell.core.errors import ForetellError, explained

_NAME = "foretell"


def serve_replicas(
    cluster: Cluster,
    build_app: Callable[[], Any],
    address: tuple[str, int],
    max_queue: int,
    grace_seconds: float,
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
            graceful_shutdown_timeout_s=grace_seconds,
        )(serve.ingress(lambda: build_app())())  # which takes only a plain function for a builder
        was_running = _check_address(address)
        try:
            with explained("the replicas did not start"):
                serve.start(http_options={"host": address[0], "port": address[1]})
                _check_address(address)  # another program may have started it meanwhile
                serve.run(deployment.bind(), name=_NAME)
            stop = threading.Event()
            signal.signal(signal.SIGTERM, lambda *_: stop.set())
            on_ready()
            stop.wait()
        finally:
            serve.delete(_NAME)
            if not was_running and not serve.status().applications:
                serve.shutdown()


def _check_address(wanted: tuple[str, int]) -> bool:
    """Whether Serve is running. It has one address for all its apps, and ignores any other."""
    from ray.serve.context import _get_global_client  # no public function gives the address

    client = _get_global_client(raise_if_no_controller_running=False)
    if client and (actual := (client.http_config.host, client.http_config.port)) != wanted:
        raise ForetellError(
            f"Ray Serve is already running at {actual[0]}, port {actual[1]}, and cannot listen "
            "elsewhere; give those as --host and --port, or run `serve shutdown` first"
        )
    return client is not None
