"""Lists the routes that report on the server."""

from functools import partial

from warmlm.api.dialect import Route
from warmlm.api.monitor.health import health
from warmlm.api.monitor.metrics import MetricsRoute
from warmlm.api.monitor.page import FILES, Page
from warmlm.api.pipeline.service import Service


def monitor_routes(service: Service) -> list[Route]:
    page = Page()
    metrics = MetricsRoute(service.catalog, service.settings.memory_limit)
    routes = [
        Route("GET", "/", page.root),
        Route("GET", f"{FILES}*", page.file),
        Route("POST", "/markdown", page.markdown),
    ]
    for prefix in ("", "/v1"):
        routes.append(Route("GET", f"{prefix}/health", partial(health, service.catalog, service.settings)))
        routes.append(Route("GET", f"{prefix}/metrics", metrics))
    return routes
