"""GET /: the web page for a browser, and the server's name for a program."""

from importlib import resources

from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import HttpError, Request, Response
from warmlm.version import VERSION

FILES = "/page/"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types, with no policy allowed, makes the browser refuse any string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


class Page:
    def __init__(self) -> None:
        self._files = {
            file.name: Response(200, file.read_bytes(), {"Content-Type": f"{kind}; charset=utf-8", **_HEADERS})
            for file in (resources.files("warmlm") / "web").iterdir()
            if (kind := _TYPES.get(file.name.rpartition(".")[2]))
        }

    async def root(self, request: Request) -> Response:
        if "text/html" in request.headers.get("accept", ""):
            return self._files["index.html"]
        return json_response({"name": "warmlm", "version": VERSION}, headers={"Vary": "Accept"})

    async def file(self, request: Request) -> Response:
        if not (response := self._files.get(request.path.removeprefix(FILES))):
            raise HttpError(404, f"there is no route {request.path}")
        return response
