"""Every refusal and failure, in the shape of the API that was called."""

from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from autodeploy.errors import AutoDeployError, RequestError, UnavailableError

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_OPENAI_TYPES, 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}

# OpenAI has none of these routes, so their clients know only vLLM's types.
_VLLM_ROUTES = ("/pooling", "/classify", "/score", "/v1/score")
_VLLM_TYPES = {400: "BadRequestError", 404: "NotFoundError"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status = status
        # A message may quote the request, which may hold what UTF-8 cannot.
        self.message = message.encode(errors="replace").decode()
        self.param = param
        self.code = code
        self.headers = headers

    @property
    def body(self) -> dict[str, Any]:
        """OpenAI's shape."""
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> JSONResponse:
        body = self.anthropic_body if path.startswith("/v1/messages") else self.body
        if path in _VLLM_ROUTES and self.status in _VLLM_TYPES:
            body["error"]["type"] = _VLLM_TYPES[self.status]
        return JSONResponse(body, self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestError():
            return ApiError(400, str(error), error.param, error.code)
        case UnavailableError():
            return ApiError(503, str(error), code="model_unavailable")
        case AutoDeployError():
            return ApiError(500, str(error))
    return ApiError(500, "The server failed. Its log has the cause.")
