import pytest

import findling
from findling.pipeline.runner.worker_check import WorkerCheck, code_digest
from findling.storage_schemas.io import lease
from findling.storage_schemas.io.files import Files


def test_one_readable_sample_is_enough_and_so_is_needing_none(tmp_path):
    files, present, absent = Files(f"{tmp_path}/store"), __file__, f"{tmp_path}/absent.jpg"
    with lease.hold(files, "discover") as held:

        def check(*samples):
            WorkerCheck(code_digest(), files, held.key, held.holder.token, samples)()

        check()
        check(absent, present)
        with pytest.raises(findling.UsageError, match=r"does not see .*absent\.jpg"):
            check(absent)
        assert files.names() == [held.key]
