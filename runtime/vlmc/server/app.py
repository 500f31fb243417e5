"""The server's routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from vlmc.artifact import Artifact
from vlmc.server.connections import authorize
from vlmc.server.exchange import Exchange
from vlmc.server.fetch import Fetcher
from vlmc.server.grammars import Grammars
from vlmc.server.metrics import Metrics
from vlmc.server.problems import Problem
from vlmc.server.replies import Json
from vlmc.server.service import Service
from vlmc.server.tasks import TaskReader

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def create_app(
    artifact: Artifact, service: Service, api_key: str | None = None, fetch: Fetcher | None = None
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    engine, metrics = service.engine, Metrics(service)
    tasks = TaskReader(service, Grammars(artifact, engine.prompts.limits), fetch)

    async def check_key(request: Request) -> None:
        authorize(request, api_key)

    api = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])

    @api.post("/chat/completions")
    async def chat() -> Response:
        return Exchange(service, metrics, tasks.chat)

    @api.post("/completions")
    async def complete() -> Response:
        return Exchange(service, metrics, tasks.completion)

    def card() -> Json:
        template = engine.prompts.template
        capabilities = {
            "vision": engine.takes_images,
            "thinking": template.can_think,
            "tools": template.takes_tools,
        }
        identity = {"id": artifact.manifest.name, "object": "model", "owned_by": "vlmc"}
        return identity | {"created": 0, "context": engine.context, "capabilities": capabilities}

    @api.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card()]})

    @api.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != artifact.manifest.name:
            raise Problem(404, f"this server has only the model {artifact.manifest.name}")
        return JSONResponse(card())

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse(service.health(), 503 if service.is_dead else 200)

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def page() -> Response:
        html = files(__package__).joinpath("page.html").read_text("utf-8")
        return HTMLResponse(html, headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.exception_handler(Problem)
    async def refuse(_: Request, problem: Problem) -> Response:
        return problem.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path} is not supported"
        return Problem(error.status_code, message).response()

    app.include_router(api)
    return app
