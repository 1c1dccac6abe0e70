"""Every refusal and failure, in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from autodeploy.errors import AutoDeployError, RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status, self.headers = status, headers
        # A message may quote the request, which may hold what UTF-8 cannot.
        message = message.encode(errors="replace").decode()
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestError():
            return ApiError(400, str(error), error.param, error.code)
        case AutoDeployError():
            return ApiError(500, str(error))
    return ApiError(500, "The server failed. Its log has the cause.")
