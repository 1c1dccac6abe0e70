"""Fetch an image from the web, within limits on where from, how much and how long."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from yarl import URL

from autodeploy.errors import RequestError

MOST_BYTES = 32 << 20
SECONDS = 10
_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


def download(url: str, domains: Collection[str] | None) -> bytes:
    """With `domains`, every host on the way must be one of them."""
    try:
        with ThreadPoolExecutor(1) as thread:  # The caller's thread may have an event loop, as a notebook's does.
            return thread.submit(asyncio.run, asyncio.wait_for(_download(url, domains), SECONDS)).result()
    except TimeoutError:
        raise RequestError(f"its download took over {SECONDS} s. Send it as a data: URL") from None
    except (aiohttp.ClientError, ValueError) as error:
        if isinstance(error, RequestError):
            raise
        raise RequestError(f"it cannot be downloaded ({type(error).__name__}). Send it as a data: URL") from error


async def _download(given: str, domains: Collection[str] | None) -> bytes:
    url = URL(given)
    # The environment's proxies and passwords are only for the user's own requests.
    async with aiohttp.ClientSession(trust_env=domains is None) as session:
        for _ in range(1 + _MOST_REDIRECTS):
            _check_host(url, domains)
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS:
                    return await _body(response)
                url = url.join(URL(response.headers.get("Location", "")))
    raise RequestError(f"its URL redirects more than {_MOST_REDIRECTS} times. Give the last one")


def _check_host(url: URL, domains: Collection[str] | None) -> None:
    if domains is not None and url.host not in {domain.lower() for domain in domains}:
        raise RequestError(
            f"{url.host} is not in multimodal_config.allowed_media_domains. Send it as a data: URL, or allow that host"
        )


async def _body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise RequestError(f"its URL answers with status {response.status}. Check the URL")
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MOST_BYTES:
            raise RequestError(f"it is larger than {MOST_BYTES >> 20} MiB. Make it smaller")
    return bytes(body)
