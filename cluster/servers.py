"""Dask's scheduler and worker without their HTTP servers.

Those ask for no credentials, serve logs and metrics, and start even when the dashboard is off.
Dask has no setting that prevents it.
"""

from distributed import Scheduler, Worker


class SchedulerWithoutHttp(Scheduler):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Open no port."""


class WorkerWithoutHttp(Worker):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Open no port."""
