import errno
import http.client
import socket
from urllib.error import HTTPError, URLError

import aiohttp
import botocore.exceptions
import pytest
import requests
import urllib3

from loader_server.sources.storage.transient import is_transient


def of_requests(status, text=""):
    response = requests.Response()
    response.status_code, response._content = status, text.encode()
    return requests.HTTPError(response=response)


def of_s3(status, code):
    answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return botocore.exceptions.ClientError(answer, "GetObject")


def of_aiohttp(status):
    return aiohttp.ClientResponseError(aiohttp.RequestInfo("", "GET", {}), (), status=status)


def answers(*statuses):
    makers = [lambda status: HTTPError("", status, "", {}, None), of_requests, of_aiohttp]
    return [make(status) for status in statuses for make in makers]


TRANSIENT = [
    *answers(401, 408, 429, 500, 503),
    of_requests(403, "<Message>Request has expired</Message>"),
    of_s3(400, "ExpiredToken"),
    of_s3(503, "SlowDown"),
    URLError(socket.gaierror(-3, "Temporary failure in name resolution")),
    URLError("timed out"),
    TimeoutError(),
    OSError(errno.ESTALE, "Stale file handle"),
    PermissionError("The provided token has expired."),
    http.client.IncompleteRead(b""),
    requests.ConnectionError(),
    requests.ReadTimeout(),
    urllib3.exceptions.ProtocolError(),
    urllib3.exceptions.ReadTimeoutError(None, "", ""),
    aiohttp.ServerDisconnectedError(),
    botocore.exceptions.EndpointConnectionError(endpoint_url=""),
    botocore.exceptions.ReadTimeoutError(endpoint_url=""),
    type("ReadTimeout", (type("TimeoutException", (Exception,), {"__module__": "httpx"}),), {})(),
]
LASTING = [
    *answers(400, 403, 404, 410),
    of_s3(403, "AccessDenied"),
    of_s3(404, "NoSuchKey"),
    URLError(FileNotFoundError(errno.ENOENT, "No such file")),
    URLError("unknown url type: htp"),
    requests.exceptions.MissingSchema(),
    OSError("image file is truncated"),
    PermissionError(errno.EACCES, "Permission denied", "token expired.jpg"),
    KeyError(503),
]


@pytest.mark.parametrize("link", ["__cause__", "__context__"])
def test_errors_are_told_apart_bare_and_wrapped(link):
    for error in TRANSIENT + LASTING:
        wrapper = RuntimeError("cannot load")
        setattr(wrapper, link, error)
        assert is_transient(error) == is_transient(wrapper) == (error in TRANSIENT), repr(error)


def test_a_final_answer_outweighs_an_earlier_time_out():
    error = of_requests(404)
    error.__context__ = TimeoutError()
    assert not is_transient(error)


def test_an_error_may_be_its_own_cause():
    error = ValueError()
    error.__cause__ = error
    assert not is_transient(error)
