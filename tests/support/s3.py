"""moto's S3 server on the loopback interface, behind a switch that cuts uploads off."""

import logging
import threading
from contextlib import contextmanager

import pytest


class Switch:
    """Drops each request that `cuts(method, path)` is true of, after half of its body."""

    def __init__(self, application):
        self.application, self.cuts, self.dropped = application, lambda method, path: False, 0

    def __call__(self, request, respond):
        if not self.cuts(request["REQUEST_METHOD"], request["PATH_INFO"]):
            return self.application(request, respond)
        self.dropped += 1
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0) // 2)
        request["werkzeug.socket"].shutdown(2)
        raise ConnectionResetError


@contextmanager
def s3_server(bucket):
    import fsspec
    import s3fs
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    switch = Switch(DomainDispatcherApplication(create_backend_app))
    server = make_server("127.0.0.1", 0, switch, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(s3fs.S3FileSystem, "retries", 1)  # so that only talweg's own are counted
        settings = {
            **{"key": "dummy", "secret": "dummy"},
            "endpoint_url": f"http://127.0.0.1:{server.port}",
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        patch.setitem(fsspec.config.conf, "s3", settings)
        try:
            fsspec.filesystem("s3").mkdir(bucket)
            switch.settings = settings
            yield switch
        finally:
            server.shutdown()
