"""Part of `faults`: runs with source and store on S3, which must outlast its outages unaided.

Each run meets one kind of outage four times: for 3 seconds as it lists the source, for long as it
reads images, and for 3 seconds again as it stores a unit and as it records that it is complete.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import findling
from support import samples
from support.command import FINDLING
from support.flaky_proxy import flaky_proxy, outages_of_a_run
from support.processes import background


def outlast(kind, seconds, server, bucket, settings, expected, folder):
    store, log = f"{bucket}/{kind}/store", folder / f"{kind}.log"
    words = ["discover", f"{bucket}/pictures", store, "--workers=1", *samples.set_options(settings)]
    with flaky_proxy(server.endpoint, 0, seed=0) as proxy:
        proxy.plan, started = outages_of_a_run(kind, seconds, 3), time.monotonic()
        environment = os.environ | {"AWS_ENDPOINT_URL": proxy.endpoint}
        with background([*FINDLING, *words], log, env=environment) as run:
            if run.wait(seconds + 900) or proxy.plan:
                raise SystemExit(f"{kind}: failed, or never met {proxy.plan}:\n{log.read_text()}")
    run_seconds, status = time.monotonic() - started, findling.status(store)
    is_whole = status.state == "complete" and not findling.verify(store).damaged
    return {
        "longest_seconds": seconds,
        "run_seconds": round(run_seconds),
        "failed_files": status.images.failed,
        "notices": log.read_text().count("Waiting for up to"),
        "identical": is_whole and samples.objects_by_key(store) == expected,
    }


def outlast_all(kinds, *arguments):
    """Run them at once, since they mostly wait."""
    with ThreadPoolExecutor(max(len(kinds), 1)) as pool:
        return dict(zip(kinds, pool.map(lambda k: outlast(k, *arguments), kinds), strict=True))
