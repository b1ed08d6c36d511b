"""Serves the web page: its files, and the Markdown rendering that it asks for."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

from warmlm.httpcore.json_body import dump_json, json_response
from warmlm.httpcore.messages import HttpError, Request, Response

FILES = "/page/"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types, with no policy allowed, makes the browser refuse any string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


class Page:
    def __init__(self) -> None:
        self._renderer = ThreadPoolExecutor(1, "warmlm-markdown")  # one thread, so that it can't crowd out inference
        self._files: dict[str, Response] = {}
        for file in (resources.files("warmlm") / "web").iterdir():
            kind = _TYPES.get(file.name.rpartition(".")[2])
            if kind:
                headers = {"Content-Type": f"{kind}; charset=utf-8", **_HEADERS}
                self._files[file.name] = Response(200, file.read_bytes(), headers)

    async def root(self, request: Request) -> Response:
        """Give the page to a browser, and Ollama's greeting to a program. Many apps go no further without it."""
        if "text/html" in request.headers.get("accept", ""):
            return self._files["index.html"]
        return Response(200, b"Ollama is running", {"Content-Type": "text/plain; charset=utf-8", "Vary": "Accept"})

    async def file(self, request: Request) -> Response:
        response = self._files.get(request.path.removeprefix(FILES))
        if not response:
            raise HttpError(404, f"there is no route {request.path}")
        return response

    async def markdown(self, request: Request) -> Response:
        """Take Markdown as the body, and give its tree of elements."""
        return json_response(await asyncio.get_running_loop().run_in_executor(self._renderer, _render, request.body))


def _render(body: bytes) -> bytes:
    from warmlm.api.monitor.markdown import tree  # Its libraries are imported only if the page is used.

    text = body.decode(errors="replace")
    if tree.is_too_large(text):
        limits = f"{tree.MAX_CHARACTERS} characters, or {tree.MAX_MARKS} line breaks and marks"
        raise HttpError(413, f"Markdown of more than {limits}, is not rendered")
    return dump_json(tree.render(text))
