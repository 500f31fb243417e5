"""The server's routes."""

from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from vlmc.artifact.reader import Artifact
from vlmc.images.prepare import low_detail_budget
from vlmc.server.access_log import line_of
from vlmc.server.connections import authorize
from vlmc.server.fetch import Fetcher
from vlmc.server.handler import RequestHandler
from vlmc.server.metrics import Metrics
from vlmc.server.openai.errors import ApiError
from vlmc.server.openai.prepare import RequestPreparer
from vlmc.server.openai.responses import Json
from vlmc.server.worker import EngineWorker

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def create_app(
    artifact: Artifact,
    worker: EngineWorker,
    api_key: str | None = None,
    fetch: Fetcher | None = None,
    max_image_tokens: int | None = None,
) -> Starlette:
    metrics = Metrics(worker)
    preparer = RequestPreparer(worker.engine, fetch, max_image_tokens)

    async def chat(request: Request) -> Response:
        authorize(request, api_key)
        return RequestHandler(worker, metrics, preparer.chat)

    async def complete(request: Request) -> Response:
        authorize(request, api_key)
        return RequestHandler(worker, metrics, preparer.completion)

    async def models(request: Request) -> Response:
        authorize(request, api_key)
        return JSONResponse({"object": "list", "data": [_model_card(worker)]})

    async def model(request: Request) -> Response:
        authorize(request, api_key)
        if request.path_params["name"] != artifact.manifest.name:
            raise ApiError(404, f"this server has only the model {artifact.manifest.name}")
        return JSONResponse(_model_card(worker))

    async def health(_: Request) -> Response:
        return JSONResponse(worker.health(), 503 if worker.is_dead else 200)

    async def prometheus(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", prometheus),
        Route("/", _page),
    ]
    handlers = {ApiError: _refuse, HTTPException: _refuse}
    return Starlette(routes=routes, exception_handlers=handlers)


def _model_card(worker: EngineWorker) -> Json:
    engine, template = worker.engine, worker.engine.prompts.template
    return {
        "id": engine.manifest.name,
        "object": "model",
        "owned_by": "vlmc",
        "created": 0,
        "context": engine.context,
        "low_detail_image_tokens": low_detail_budget(engine.manifest.vision.recipe),
        "capabilities": {
            "vision": True,
            "thinking": template.can_think,
            "tools": template.takes_tools,
        },
    }


async def _page(_: Request) -> Response:
    html = files(__package__).joinpath("page.html").read_text("utf-8")
    return HTMLResponse(html, headers={"Content-Security-Policy": _PAGE_POLICY})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path} is not supported")
    refusal = ApiError.of(error)
    line_of(request.scope).fail(refusal)
    return refusal.response()
