"""The router finds the handler for a method and a path."""

from warmlm.httpcore.messages import Handler, HttpError, Request, Response


class Router:
    def __init__(self) -> None:
        self._routes: dict[str, dict[str, Handler]] = {}

    def add(self, method: str, path: str, handler: Handler) -> None:
        """A path that ends in `/*` takes everything below it. A GET route answers HEAD too."""
        methods = self._routes.setdefault(path, {})
        methods[method] = handler
        if method == "GET":
            methods["HEAD"] = handler

    async def __call__(self, request: Request) -> Response:
        methods = self._methods(request.path.rstrip("/") or "/")
        if request.method in methods:
            return await methods[request.method](request)
        allow = {"Allow": ", ".join([*sorted(methods), "OPTIONS"])}
        if request.method == "OPTIONS":
            return Response(204, headers=allow)
        raise HttpError(405, f"{request.path} takes {allow['Allow']}, not {request.method}", allow)

    def _methods(self, path: str) -> dict[str, Handler]:
        if path in self._routes:
            return self._routes[path]
        if path == "*":
            return {}
        for pattern, methods in self._routes.items():
            if pattern.endswith("/*") and path.startswith(pattern[:-1]):
                return methods
        raise HttpError(404, f"there is no route {path}")
